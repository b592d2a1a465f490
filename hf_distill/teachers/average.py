"""A teacher that is a moving average of its own student (Tarvainen and Valpola 2017, arXiv:1703.01780)."""

import copy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import TrainerCallback

FILE = "moving_average.safetensors"


class MovingAverage(TrainerCallback):
    def __init__(self, student: Any) -> None:
        self.student, self.model = student, copy.deepcopy(student).float()
        self.model.name_or_path = ""  # its head starts untrained, which in a stored teacher is refused

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        # A short memory at first, or the random start would linger for thousands of steps.
        decay, current = min(args.teacher_ema, state.global_step / (9 + state.global_step)), self.student.state_dict()
        for name, average in self.model.named_parameters():
            average.lerp_(current[name].to(average), 1 - decay)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(current.get(name, buffer))

    def save(self, checkpoint: Path) -> None:
        safetensors.torch.save_model(self.model, str(checkpoint / FILE))

    def load(self, checkpoint: Path) -> None:
        safetensors.torch.load_model(self.model, checkpoint / FILE)

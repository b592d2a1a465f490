"""A frozen model that is run for every batch."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from hf_distill.calling import autocast, input_names, on_device
from hf_distill.errors import DistillError, listed, not_finite
from hf_distill.features.capture import Capture, is_feature
from hf_distill.features.layout import check_tokens
from hf_distill.shortcuts import Shortcuts
from hf_distill.tasks.base import Batch, Task
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.placing import computing_dtype, placed


class LiveTeacher(Teacher):
    def __init__(self, model: Any, task: Task, args: Any, shortcuts: bool = True) -> None:
        if missing := task.untrained(model):
            raise DistillError(
                f"The teacher's checkpoint lacks {listed(missing, most=4)}, so its predictions are random. "
                "Use a fine-tuned teacher, or call `distill()`, which fine-tunes it first."
            )
        model, self.own_device = placed(model.eval().requires_grad_(False), args)
        self.model, self.task, self.input_names = model, task, input_names(model)
        self.device, self.dtype = args.device, computing_dtype(args)
        self.shortcuts = Shortcuts(model) if shortcuts else None
        self._captures: dict[frozenset[str], Capture] = {}

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        if self.model.training:
            self.model.eval()
        if names not in self._captures:
            self._captures[names] = Capture(self.model, list(filter(is_feature, names)), "teacher")
        capture, inputs = self._captures[names], on_device(batch, self.own_device)
        with ExitStack() as running:
            # Not `inference_mode`: its tensors cannot be the target of a loss that saves them for the backward pass.
            for context in (torch.no_grad(), autocast(self.own_device, self.dtype), capture.recording()):
                running.enter_context(context)
            if self.shortcuts:
                running.enter_context(self.shortcuts.taken(self.shortcuts.can_skip(capture.names)))
                running.enter_context(self.shortcuts.packed(capture.names))
                running.enter_context(self.shortcuts.channels_last())
            returned = self.task.forward(self.model, self.model, inputs, self.input_names, **capture.options)
            features = capture.features(returned)
        check_tokens(features, self.task.state_mask(inputs), "teacher")
        returned = self.task.compact(returned)
        available = {name: value for name, value in returned.items() if isinstance(value, Tensor)} | features
        if unknown := names - available.keys():
            raise DistillError(f"The teacher has no output {listed(unknown)}. Read one of {listed(available, 30)}.")
        outputs = {name: available[name].to(self.device, torch.float32) for name in names}
        if broken := [name for name in names if not is_feature(name) and not outputs[name].isfinite().all()]:
            raise not_finite(f"In {self.dtype}, the teacher's {listed(broken)}")
        return outputs

"""A frozen model that is run for every batch."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_distill.errors import DistillError, listed
from hf_distill.models import as_outputs, autocast, on_device, untrained_weights
from hf_distill.shortcuts import Shortcuts
from hf_distill.tasks.base import Batch
from hf_distill.teachers.base import HIDDEN, Teacher, hidden_name, is_hidden


class LiveTeacher(Teacher):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, shortcuts: bool = True) -> None:
        if missing := untrained_weights(model):
            raise DistillError(
                f"The teacher's checkpoint lacks {listed(missing, most=4)}, so its predictions are random. "
                "Use a fine-tuned teacher, or call `distill()`, which fine-tunes it first."
            )
        self.model = model.eval().requires_grad_(False)
        if not getattr(model, "hf_device_map", None):
            model.to(device)
        self.device, self.dtype = device, dtype
        self.shortcuts = Shortcuts(model) if shortcuts else None

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        if self.model.training:
            self.model.eval()
        options = {"output_hidden_states": True} if any(map(is_hidden, names)) else {}
        last_layer = hidden_name(getattr(getattr(self.model, "config", None), "num_hidden_layers", -1))
        shortcuts = self.shortcuts.taken(first_token_only=last_layer not in names) if self.shortcuts else nullcontext()
        # Not `inference_mode`: its tensors cannot be the target of a loss that saves them for the backward pass.
        with torch.no_grad(), autocast(self.device, self.dtype), shortcuts:
            available = dict(as_outputs(self.model(**on_device(batch, self.device), **options)))
        available |= {hidden_name(layer): state for layer, state in enumerate(available.pop(HIDDEN, None) or ())}
        if unknown := names - available.keys():
            raise DistillError(f"The teacher has no output {listed(unknown)}. Read one of {listed(available, 30)}.")
        outputs = {name: available[name].float() for name in names}
        if broken := [name for name in names if not is_hidden(name) and not outputs[name].isfinite().all()]:
            raise DistillError(
                f"The teacher's {listed(broken)} are not finite (NaN or infinite) when run in {self.dtype}. "
                "Check its weights; if it overflows in half precision, train with bf16 or in fp32."
            )
        return outputs

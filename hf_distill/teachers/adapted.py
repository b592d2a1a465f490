"""A teacher that answers in the student's terms: its order of classes, and its tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_distill.calling import on_device, only
from hf_distill.features.capture import is_feature
from hf_distill.tasks.base import Batch, Task
from hf_distill.teachers.base import ALIGNED, Teacher
from hf_distill.teachers.views import View


@dataclass
class AdaptedTeacher(Teacher):
    source: Teacher
    task: Task
    view: View
    input_names: frozenset[str] | None
    class_order: list[int] | None
    classes: Sequence[str]
    """In the student's order. Empty if no model names them."""
    expand: Callable[[Tensor, Batch], Any]

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        read = self.input_names and self.input_names | {*self.task.derived_keys}
        outputs = self.source(only(self.view.inputs(batch), read), names)
        device = next(iter(outputs.values())).device
        if self.class_order is not None and "logits" in outputs:
            outputs["logits"] = outputs["logits"][..., on_device(torch.tensor(self.class_order), device)]
        by_token = [name for name in names if is_feature(name) and outputs[name].ndim == 3]
        alignment = self.view.alignment(batch, device) if by_token or self.task.outputs_by_token else None
        for name in names & {*self.task.output_names}:
            expanded = self.expand(outputs[name], batch)
            outputs[name] = self.task.for_student(name, expanded, batch, alignment, self.classes)
        if alignment is not None:
            outputs |= {name: alignment.picked(outputs[name]) for name in by_token} | {ALIGNED: alignment.covered}
        return outputs

    def end_epoch(self) -> None:
        self.source.end_epoch()

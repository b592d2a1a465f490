"""A teacher that answers in the student's terms: its order of classes, and its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_distill.features.alignment import UNALIGNED
from hf_distill.models import on_device, only
from hf_distill.tasks.base import Batch
from hf_distill.teachers.base import ALIGNED, Teacher, is_hidden
from hf_distill.teachers.views import OwnTokens, SharedTokens


@dataclass
class AdaptedTeacher(Teacher):
    source: Teacher
    view: SharedTokens | OwnTokens
    input_names: frozenset[str] | None
    class_order: list[int] | None

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        outputs = self.source(only(self.view.inputs(batch), self.input_names), names)
        if self.class_order is not None and "logits" in outputs:
            logits = outputs["logits"]
            outputs["logits"] = logits[..., on_device(torch.tensor(self.class_order), logits.device)]
        hidden = list(filter(is_hidden, names))
        if hidden and (positions := self.view.alignment(batch)) is not None:
            positions = on_device(positions, outputs[hidden[0]].device)
            rows = torch.arange(len(positions), device=positions.device)[:, None]
            outputs |= {name: outputs[name][rows, positions] for name in hidden}
            outputs[ALIGNED] = positions != UNALIGNED
        return outputs

    def end_epoch(self) -> None:
        self.source.end_epoch()

"""A teacher that is a column of the data: probabilities that some model gave earlier."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_distill.calling import on_device
from hf_distill.data.soft_labels import SoftLabels
from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Batch
from hf_distill.tasks.base.training import Example
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.views import TEACHER_PREFIX, View

KEY = f"{TEACHER_PREFIX}.stored"
SMALLEST = 1e-12
"""Stands in for a probability of 0, whose logit would be infinite."""


class StoredTeacher(Teacher, View):
    def __init__(self, labels: SoftLabels, device: torch.device) -> None:
        self.labels, self.device, self.columns = labels, device, (labels.column,)

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        if self.labels.column not in examples[0]:  # data for evaluation needs none
            return {}
        chances = torch.from_numpy(np.stack([self.labels.read(each[self.labels.column]) for each in examples])).double()
        logits = chances.clamp(min=SMALLEST).log() if self.labels.exclusive else chances.logit(SMALLEST)
        return {KEY: (logits - logits.mean(-1, True) * self.labels.exclusive).float()}

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        if KEY not in batch:
            raise DistillError(f"This batch was not made from rows with {self.labels.column!r}. Keep that column.")
        if names != {"logits"}:
            raise DistillError(f"Stored soft labels have no {listed(names - {'logits'})}. Read their logits alone.")
        return {"logits": on_device(batch[KEY], self.device)}

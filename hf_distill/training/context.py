"""The one object that every loss hook receives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hf_distill.errors import DistillError
from hf_distill.features.projectors import Link
from hf_distill.tasks.base import Batch, Unit
from hf_distill.teachers.base import ALIGNED, Teacher, hidden_name
from hf_distill.teachers.ensemble import of_member


class TeacherOutputs(Mapping[str, Tensor]):
    """The teacher's outputs for one batch, in the student's order of classes and on the student's tokens.

    Nothing is computed until a hook reads it. What one batch needed is then fetched in a single pass for the next
    ones, so a hook of the user's gets its outputs cached without having to name them.
    """

    def __init__(self, teacher: Teacher, batch: Batch, wanted: set[str]) -> None:
        self._teacher, self._batch, self._wanted = teacher, batch, wanted
        self._outputs: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._outputs:
            self.fetch(name)
        return self._outputs[name]

    def fetch(self, *names: str) -> None:
        """Get these outputs, and all that earlier batches needed."""
        self._outputs = self._teacher(self._batch, frozenset({*names, *self._wanted}))
        self._wanted.update(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    @property
    def logits(self) -> Tensor:
        return self["logits"]

    def hidden_state(self, layer: int, teacher: int = 0) -> Tensor:
        """The output of one layer of one teacher. Layer 0 is the embeddings."""
        return self[of_member(teacher, hidden_name(layer))]

    def has_target(self, layer: int, teacher: int = 0) -> Tensor:
        """True for each token that `hidden_state` has a target for: all of them, unless the tokenizers differ."""
        state = self.hidden_state(layer, teacher)
        return self._outputs.get(of_member(teacher, ALIGNED), state.new_ones(state.shape[:2], dtype=torch.bool))


@dataclass(frozen=True)
class LayerPair:
    student: Tensor
    """Shape (examples, tokens, width), already projected to the teacher's width."""
    teacher: Tensor
    weight: Tensor
    """Shape (examples, tokens). Over all pairs it adds up to 1, or less for a token that a teacher did not read."""


@dataclass
class LossContext:
    batch: Batch
    student: Any
    """The student's own output, such as `student.logits`."""
    teacher: TeacherOutputs
    step: int
    """The number of optimizer steps taken so far."""
    masks: Mapping[Unit, Tensor]
    """For each unit, the positions that count. The trainer applies them, so a hook need not."""
    projections: Sequence[tuple[Link, Tensor]] = field(default=(), repr=False)

    @cached_property
    def layer_pairs(self) -> list[LayerPair]:
        """The hidden states that `layer_map` pairs up."""
        if not self.projections:
            raise DistillError(
                "A loss reads `layer_pairs`, but no layers are mapped. Have hidden_weight above 0 when `train()` "
                "starts, or declare the term in `terms` with reads=['hidden_states']."
            )
        return [
            LayerPair(
                projected.float(),
                self.teacher.hidden_state(link.teacher_layer, link.teacher),
                link.weight * self.teacher.has_target(link.teacher_layer, link.teacher),
            )
            for link, projected in self.projections
        ]

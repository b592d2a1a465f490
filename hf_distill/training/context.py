"""The one object that every loss hook receives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hf_distill.errors import DistillError
from hf_distill.features.capture import HIDDEN, feature_name
from hf_distill.features.layout import side_by_side
from hf_distill.features.projectors import Link
from hf_distill.tasks.base import Batch, Unit
from hf_distill.teachers.base import ALIGNED, Teacher
from hf_distill.teachers.ensemble import of_member
from hf_distill.training.mapping import teacher_feature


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

    def only(self, names: Collection[str]) -> dict[str, Tensor]:
        """These outputs, this once."""
        return self._teacher(self._batch, frozenset(names))

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    @property
    def logits(self) -> Tensor:
        return self["logits"]

    def hidden_state(self, layer: int | str, teacher: int = 0) -> Tensor:
        """The output of one layer or named module of one teacher. Layer 0 is the embeddings."""
        return self[of_member(teacher, feature_name(layer))]

    def aligned(self, teacher: int) -> Tensor | bool:
        """True for each token that has a target, once one is read: all of them, unless the tokenizers differ."""
        return self._outputs.get(of_member(teacher, ALIGNED), True)

    def where_aligned(self, values: Tensor) -> Tensor:
        """A value for each token, with 0 for those that some teacher has no target for."""
        for name, aligned in self._outputs.items():
            values = values * aligned if name.endswith(ALIGNED) else values
        return values


@dataclass(frozen=True)
class LayerPair:
    student: Tensor
    """Shape (examples, tokens, width), already projected to the teacher's width. A map's pixels are its tokens."""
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
    temperature: float
    """As scheduled for this step."""
    links: Sequence[Link] = field(default=(), repr=False)
    features: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    projections: Sequence[Tensor] = field(default=(), repr=False)

    @cached_property
    def layer_pairs(self) -> list[LayerPair]:
        """The hidden states that `layer_map` pairs up."""
        if not self.projections:
            raise DistillError(
                "A loss reads `layer_pairs`, but no layers are mapped. Have hidden_weight above 0 when `train()` "
                "starts, or declare the term in `terms` with reads=['hidden_states']."
            )
        pairs = [(link, *self.compared(link)) for link in self.links]
        return [LayerPair(student, teacher, link.weight * mask) for link, student, teacher, mask, _ in pairs]

    def compared(self, link: Link, kinds: Sequence[str] = (), projected: bool = True) -> tuple[Any, Any, Tensor, bool]:
        """Both models' features, the positions that count, and whether those are the batch's tokens.

        The features are a layer's output, or a tuple of those `kinds` of attention's projections.
        """
        ours = [self.features[feature_name(link.student_layer, kind)].float() for kind in kinds or [HIDDEN]]
        theirs = [self.teacher[teacher_feature(link, kind)] for kind in kinds or [HIDDEN]]
        if projected and not kinds:
            ours = [self.projections[self.links.index(link)].float()]
        is_text = "input_ids" in self.batch
        if is_text and ours[0].ndim != theirs[0].ndim:
            raise DistillError(
                f"layer_map pairs {link.student_layer!r} with {link.teacher_layer!r}, but only one of them has a "
                "vector for each token. Pair two that have, or two that have one for each example."
            )
        student, teacher = zip(*map(side_by_side, ours, theirs))
        by_token = is_text and ours[0].ndim == 3
        every = torch.ones_like(student[0][..., 0], dtype=torch.bool)
        mask = self.masks["token"] & self.teacher.aligned(link.teacher) if by_token else every
        return (student, teacher, mask, by_token) if kinds else (student[0], teacher[0], mask, by_token)

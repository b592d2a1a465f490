"""The interface that every kind of teacher implements."""

from abc import ABC, abstractmethod

from torch import Tensor

from hf_distill.tasks.base import Batch

ALIGNED = "aligned_tokens"
"""An output that marks the student's tokens for which a teacher with other tokens has a target."""


class Teacher(ABC):
    @abstractmethod
    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        """The named outputs for this batch, without gradients: `logits`, `hidden_states.4` and so on.

        They are on the training device. The batch may be there too, or still on the host.
        """

    def end_epoch(self) -> None:  # noqa: B027
        """Told after each pass over the training data."""

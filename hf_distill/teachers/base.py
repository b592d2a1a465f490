"""The interface that every kind of teacher implements."""

from abc import ABC, abstractmethod

from torch import Tensor

from hf_distill.tasks.base import Batch

HIDDEN = "hidden_states"
ALIGNED = "aligned_tokens"
"""An output that marks the student's tokens for which the teacher's hidden states hold a target."""


class Teacher(ABC):
    @abstractmethod
    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        """The named outputs for this batch, without gradients: `logits`, `hidden_states.4` and so on.

        They are on the training device. The batch may be there too, or still on the host.
        """

    def end_epoch(self) -> None:  # noqa: B027
        """Told after each pass over the training data."""


def hidden_name(layer: int) -> str:
    return f"{HIDDEN}.{layer}"


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)

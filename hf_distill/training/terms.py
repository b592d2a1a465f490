"""How a term of the loss is declared, and how its values become one number."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Unit

UNITS: tuple[Unit, ...] = get_args(Unit)
MOST_UNREAD_LOSSES = 500


@dataclass(frozen=True)
class Term:
    """A subclass's declaration of one term, as an entry of `DistillationTrainer.terms`.

    Args:
        unit: What the hook returns one value for: each `"example"`, real `"token"` or `"label"`.
        reads: The model outputs that the hook reads, of `"logits"` and `"hidden_states"`. Left out, nothing is skipped.
        weight: The weight of a term of `extra_losses`. The three built-in terms take theirs from the arguments.
    """

    unit: Unit = "example"
    reads: Collection[str] | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise DistillError(f"A Term has the unit {self.unit!r}. Use one of {listed(UNITS)}.")


class TermMeans:
    """Averages the terms of one batch, and keeps them for the log."""

    def __init__(self, term: Callable[[str], Term], masks: Mapping[Unit, Tensor], divisors: object = None) -> None:
        self.term, self.masks = term, masks
        # In a training step the divisors cover every batch and process of the update. Elsewhere a batch stands alone.
        self.divisors = divisors if isinstance(divisors, dict) else {}
        self.in_training_step = bool(self.divisors)
        self.by_name: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor) -> Tensor:
        unit = self.term(name).unit
        mask = self.masks[unit]
        if name in self.by_name:
            raise DistillError(f"extra_losses returns {name!r}, the name of a built-in term. Choose another.")
        if values.shape != mask.shape:
            raise DistillError(
                f"The {name} term has shape {tuple(values.shape)}, but its unit is the {unit}, which takes "
                f"{tuple(mask.shape)}. Return one value for each {unit} and leave the averaging to the trainer, "
                "or declare another unit in `terms`."
            )
        divisor = self.divisors[unit] if self.in_training_step else mask.sum().clamp(min=1)
        self.by_name[name] = torch.where(mask, values.float(), 0).sum() / divisor
        return self.by_name[name]


class FiniteCheck:
    """For a loss that is not finite, the stock Trainer would log a made-up value and go on.

    Reading a loss makes the host wait for its device, so there they are read in bulk, before a log or a save.
    """

    def __init__(self) -> None:
        self.unread: list[tuple[int, list[str], Tensor]] = []

    def add(self, loss: Tensor | float, terms: Mapping[str, Tensor], step: int) -> None:
        if not isinstance(loss, Tensor):
            raise DistillError("The batch has no labels and the teacher no weight. Add labels, or raise alpha.")
        self.unread.append((step, list(terms), torch.stack([loss, *terms.values()]).detach()))
        if loss.is_cpu or len(self.unread) >= MOST_UNREAD_LOSSES:
            self.read()

    def read(self) -> None:
        unread, self.unread = self.unread, []
        for step, names, values in unread:
            loss, *means = values.tolist()
            if not math.isfinite(loss):
                broken = [name for name, mean in zip(names, means) if not math.isfinite(mean)] or names
                raise DistillError(
                    f"The loss is {loss} at step {step + 1}, in the term(s) {listed(broken)}. Lower learning_rate, "
                    "use bf16 rather than fp16, and check any loss of your own for a log or a division of zero."
                )

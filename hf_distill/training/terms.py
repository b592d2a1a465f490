"""How a term of the loss is declared, and how its values become one number."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Unit

UNITS: tuple[Unit, ...] = get_args(Unit)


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


def masked_sum(name: str, values: Tensor, unit: Unit, masks: Mapping[Unit, Tensor]) -> Tensor:
    """The sum of a term over the units that are scored."""
    mask = masks[unit]
    if values.shape != mask.shape:
        raise DistillError(
            f"The {name} term has shape {tuple(values.shape)}, but its unit is the {unit}, which takes "
            f"{tuple(mask.shape)}. Return one value for each {unit} and leave the averaging to the trainer, "
            "or declare another unit in `terms`."
        )
    return torch.where(mask, values.float(), 0).sum()


def check_finite(loss: Tensor, means: Mapping[str, Tensor], step: int) -> None:
    """The stock Trainer would log a made-up value and go on, training weights that are all NaN."""
    if not loss.isfinite():
        broken = [name for name, mean in means.items() if not mean.isfinite()] or list(means)
        raise DistillError(
            f"The loss is {loss.item()} at step {step + 1}, in the term(s) {listed(broken)}. Lower learning_rate, "
            "use bf16 rather than fp16, and check any loss of your own for a log or a division of zero."
        )

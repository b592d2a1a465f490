"""The losses by name. Each function is called with those of the known values that its parameters name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor


@dataclass
class Loss:
    function: Callable[..., Tensor]
    same_shape: bool = field(default=True, kw_only=True)
    """Whether both models need as many outputs."""

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    def __call__(self, student: Any, teacher: Any, **known: Any) -> Tensor:
        return self.function(student, teacher, **{name: known[name] for name in self.parameters & known.keys()})


@dataclass
class FeatureLoss(Loss):
    unit: Literal["example", "token"]
    projected: bool
    """Whether it needs the student's features at the teacher's width."""
    reads: tuple[str, ...]
    """The projections of attention that it takes, as tuples, in place of a layer's output."""
    last_pair_only: bool


OUTPUT_LOSSES: dict[str, Loss] = {}
FEATURE_LOSSES: dict[str, FeatureLoss] = {}


def on_outputs[Function: Callable[..., Tensor]](name: str, same_shape: bool = True) -> Callable[[Function], Function]:
    """After both models' outputs, the function may take `temperature`, `beta`, `labels` and the scored `mask`."""

    def register(function: Function) -> Function:
        OUTPUT_LOSSES[name] = Loss(function, same_shape=same_shape)
        return function

    return register


def on_features[Function: Callable[..., Tensor]](
    name: str,
    unit: Literal["example", "token"],
    projected: bool = False,
    reads: tuple[str, ...] = (),
    last_pair_only: bool = False,
) -> Callable[[Function], Function]:
    """Features have the axes example, position and width.

    The function may also take the `mask` of real positions, both models' `heads`, and the `earlier` pair's features.
    """

    def register(function: Function) -> Function:
        FEATURE_LOSSES[name] = FeatureLoss(function, unit, projected, reads, last_pair_only)
        return function

    return register

"""Features of any shape as (example, position, width), with as many positions on both sides."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from hf_distill.errors import DistillError


def width(feature: Tensor) -> int:
    """A feature map has its channels before its pixels."""
    return feature.shape[1 if feature.ndim == 4 else -1]


def side_by_side(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The larger of two maps is averaged down to the smaller. A vector is a map of one pixel."""
    if student.ndim == teacher.ndim == 3 and student.shape[1] == teacher.shape[1]:
        return student, teacher
    maps = _as_map(student), _as_map(teacher)
    height, across = (min(each.shape[axis] for each in maps) for axis in (2, 3))
    ours, theirs = (functional.adaptive_avg_pool2d(each, (height, across)).flatten(2).mT for each in maps)
    return ours, theirs


def check_tokens(features: Mapping[str, Tensor], tokens: Tensor | None, role: str) -> None:
    """A text model's feature has one vector for each token, or one for each example."""
    if tokens is None:
        return
    for name, feature in features.items():
        if feature.shape[:-1] not in (tokens.shape, tokens.shape[:1]):
            raise DistillError(
                f"The {role}'s {name} has shape {tuple(feature.shape)} for tokens of shape {tuple(tokens.shape)}. "
                "Map a module that gives a vector for each token (batch first), or one for each example."
            )


def _as_map(feature: Tensor) -> Tensor:
    if feature.ndim != 3:
        return feature if feature.ndim == 4 else feature[..., None, None]
    side = math.isqrt(feature.shape[1])  # the patches of a vision transformer follow its special tokens
    return feature[:, -(side**2) :].mT.reshape(len(feature), -1, side, side)

"""Losses on hidden states, whose last axis holds the features."""

from torch import Tensor
from torch.nn import functional


def feature_mse(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error averaged over features, as in TinyBERT (Jiao et al. 2019, arXiv:1909.10351).

    It gives the student a target for every token, so it helps most when labelled examples are few.
    """
    return functional.mse_loss(student.float(), teacher.float(), reduction="none").mean(-1)

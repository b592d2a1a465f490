"""Losses on logits, whose last axis holds the classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

NO_LABEL = -100


def forward_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² · KL(teacher ‖ student) at temperature T (Hinton et al. 2015, arXiv:1503.02531).

    The usual choice. The factor T² keeps the size of the gradient independent of T.
    """
    student_log_probabilities = (student.float() / temperature).log_softmax(-1)
    teacher_probabilities = (teacher.float() / temperature).softmax(-1)
    divergence = functional.kl_div(student_log_probabilities, teacher_probabilities, reduction="none")
    return temperature**2 * divergence.sum(-1)


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """Cross-entropy with the gold class, and 0 where there is none."""
    return functional.cross_entropy(
        logits.float().movedim(-1, 1),
        labels.long(),
        class_weights,
        ignore_index=NO_LABEL,
        reduction="none",
        label_smoothing=smoothing,
    )


def mix_softened(logits: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
    """Logits whose softmax at this temperature is the weighted mean of the given logits' softmaxes."""
    weighted = [
        (each.float() / temperature).log_softmax(-1) + math.log(weight)
        for each, weight in zip(logits, weights, strict=True)
        if weight > 0
    ]
    return temperature * torch.stack(weighted).logsumexp(0)

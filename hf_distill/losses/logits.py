"""Losses on logits, whose last axis holds the classes. A factor T² keeps each gradient's size independent of T."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hf_distill.losses.registry import on_outputs

NO_LABEL = -100
IMPOSSIBLE = -1e4
"""The logit of what cannot be an answer. It is finite, so that no divergence meets infinity times zero."""


@on_outputs("kl")
def forward_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² · KL(teacher ‖ student) at temperature T (Hinton et al. 2015, arXiv:1503.02531). The usual choice."""
    return temperature**2 * divergence(_softened(teacher, temperature), _softened(student, temperature))


@on_outputs("reverse_kl")
def reverse_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² · KL(student ‖ teacher) (Gu et al. 2023, arXiv:2306.08543).

    For a student too small to cover all the teacher's answers: it keeps to the likeliest.
    """
    return forward_kl(teacher, student, temperature)


@on_outputs("jsd")
def jensen_shannon(student: Tensor, teacher: Tensor, temperature: float, beta: float = 0.5) -> Tensor:
    """T² times the mean KL from each model to their mixture, with the weight β for the teacher in both (Agarwal et
    al. 2023, arXiv:2306.13649).

    It is bounded, so it suits a teacher that is sometimes confidently wrong. Near 0 it acts as `kl`, and near 1 as
    `reverse_kl`.
    """
    ours, theirs = _softened(student, temperature), _softened(teacher, temperature)
    mixture = torch.logaddexp(ours + math.log(1 - beta), theirs + math.log(beta))
    return temperature**2 * ((1 - beta) * divergence(ours, mixture) + beta * divergence(theirs, mixture))


@on_outputs("mse")
def logit_mse(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error, averaged over the outputs (Ba and Caruana 2014, arXiv:1312.6184).

    The loss for regression. For classes it needs no temperature, and heeds the unlikely ones as much as the rest.
    """
    return (student.float() - teacher.float()).square().mean(-1)


@on_outputs("dkd")
def decoupled(
    student: Tensor, teacher: Tensor, temperature: float, labels: Tensor | None = None, others_weight: float = 8.0
) -> Tensor:
    """KL over "the target or not", plus 8 times the KL among the other classes (Zhao et al. 2022, arXiv:2203.08679).

    For many classes and a confident teacher, whose ranking of the others plain KL all but ignores. The target is the
    gold class, or else the teacher's.
    """
    target = teacher.argmax(-1) if labels is None else torch.where(labels == NO_LABEL, teacher.argmax(-1), labels)
    is_target = torch.arange(teacher.shape[-1], device=teacher.device) == target[..., None]

    def split(logits: Tensor) -> tuple[Tensor, Tensor]:
        every = _softened(logits, temperature)
        others = every.masked_fill(is_target, IMPOSSIBLE)
        return torch.cat([every.gather(-1, target[..., None]), others.logsumexp(-1, True)], -1), others.log_softmax(-1)

    on_target, among_others = map(divergence, split(teacher), split(student))
    return temperature**2 * (on_target + others_weight * among_others)


@on_outputs("dist")
def dist(student: Tensor, teacher: Tensor, temperature: float, mask: Tensor) -> Tensor:
    """T² times 1 - Pearson's r of the probabilities, across classes plus across the batch (Huang et al. 2022,
    arXiv:2205.10536).

    For a teacher far stronger than its student, which can match its order of the classes but not its confidence.
    """
    ours, theirs = _softened(student, temperature).exp(), _softened(teacher, temperature).exp()
    across_classes = functional.cosine_similarity(ours - ours.mean(-1, True), theirs - theirs.mean(-1, True), dim=-1)
    scored = mask.reshape(-1, 1)
    columns = [each.flatten(0, -2) * scored for each in (ours, theirs)]
    centred = [(each - each.sum(0) / scored.sum().clamp(min=1)) * scored for each in columns]
    across_batch = functional.cosine_similarity(centred[0], centred[1], dim=0).mean()
    return temperature**2 * (2 - across_classes - across_batch)


@on_outputs("standardized_kl")
def standardized_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Forward KL between z-scored logits (Sun et al. 2024, arXiv:2403.01427).

    For a student whose logits have another range than the teacher's. Of two classes it leaves only the order.
    """
    ours, theirs = (functional.layer_norm(each.float(), each.shape[-1:], eps=1e-7) for each in (student, teacher))
    return forward_kl(ours, theirs, temperature)


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, class_weights: Tensor | None = None
) -> Tensor:
    """Cross-entropy with the gold class, and 0 where there is none."""
    each = functional.cross_entropy(
        logits.float().flatten(0, -2),
        labels.long().flatten(),
        class_weights,
        ignore_index=NO_LABEL,
        reduction="none",
        label_smoothing=smoothing,
    )
    return each.view(labels.shape)


def mix_softened(logits: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
    """Logits whose softmax at this temperature is the weighted mean of the given logits' softmaxes."""
    weighted = [
        _softened(each, temperature) + math.log(weight)
        for each, weight in zip(logits, weights, strict=True)
        if weight > 0
    ]
    return temperature * torch.stack(weighted).logsumexp(0)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first ‖ second), from log-probabilities."""
    probabilities = first.exp()
    return torch.where(probabilities == 0, 0, probabilities * (first - second)).sum(-1)


def _softened(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)

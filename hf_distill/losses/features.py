"""Losses on features, whose axes are example, position and width. The pixels of a feature map are its positions."""

import torch
from torch import Tensor
from torch.nn import functional

from hf_distill.losses.registry import on_features


@on_features("hidden_mse", "token", projected=True)
def feature_mse(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error averaged over features, as in TinyBERT (Jiao et al. 2019, arXiv:1909.10351).

    It gives the student a target for every token, so it helps most when labelled examples are few.
    """
    return functional.mse_loss(student.float(), teacher.float(), reduction="none").mean(-1)


@on_features("cosine", "token", projected=True)
def cosine(student: Tensor, teacher: Tensor) -> Tensor:
    """1 - cos, as in DistilBERT (Sanh et al. 2019, arXiv:1910.01108). Its weight need not suit the states' size."""
    return 1 - functional.cosine_similarity(student, teacher, dim=-1)


@on_features("pkd", "example", projected=True)
def patient(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """Squared distance between the first token's normalised states (Sun et al. 2019, arXiv:1908.09355).

    For a classifier that reads that token, and a student too small to match the others as well.
    """
    ours, theirs = (functional.normalize(each[:, 0], dim=-1) for each in (student, teacher))
    return (ours - theirs).square().sum(-1) * mask[:, 0]


@on_features("gram", "example", projected=True)
def gram(student: Tensor, teacher: Tensor, mask: Tensor, earlier: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """MSE between the matrices that relate a layer's features to the earlier layer's (Yim et al. 2017, FSP).

    It teaches how features change with depth, and nothing of where. The first layer is related to itself.
    """
    share = (mask / mask.sum(-1, True).clamp(min=1))[..., None]
    before = earlier or (student, teacher)
    first, second = torch.cat([before[0], before[1]], 1), torch.cat([student * share, -teacher * share], 1)
    if first.shape[1] > second.shape[2]:
        return (first.mT @ second).square().mean((1, 2))
    # The same as a sum over pairs of positions, of which a text has far fewer than pairs of features.
    return ((first @ first.mT) * (second @ second.mT)).sum((1, 2)) / (first.shape[-1] * second.shape[-1])


@on_features("nst", "example")
def neuron_selectivity(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """The squared MMD, with the kernel (x·y)², between the neurons' patterns over positions (Huang and Wang 2017,
    arXiv:1707.01219). For unequal widths without a projector."""
    ours, theirs = (functional.normalize(each * mask[..., None], dim=1) for each in (student, teacher))
    return (ours @ ours.mT / ours.shape[-1] - theirs @ theirs.mT / theirs.shape[-1]).square().sum((1, 2))


@on_features("rkd", "example")
def relational(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """Huber losses on the distances, and twice on the angles, among the batch's mean features (Park et al. 2019,
    arXiv:1904.05068). For unrelated architectures, and for features that are used by their neighbours."""

    def relations(features: Tensor) -> tuple[Tensor, Tensor]:
        means = (features * mask[..., None]).sum(1) / mask.sum(1, True).clamp(min=1)
        offsets = means[None] - means[:, None]
        distances = torch.linalg.vector_norm(offsets, dim=-1)
        directions = offsets / torch.where(distances > 0, distances, 1)[..., None]
        usual = distances.sum() / (distances > 0).sum().clamp(min=1)
        return distances / usual.clamp(min=1e-12), directions @ directions.mT

    distances, angles = (
        functional.smooth_l1_loss(*each, reduction="none") for each in zip(relations(student), relations(teacher))
    )
    return distances.mean(1) + 2 * angles.mean((1, 2))


@on_features("attention_transfer", "example")
def attention_transfer(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """Squared distance between the normalised maps of each position's energy (Zagoruyko and Komodakis 2016,
    arXiv:1612.03928). For CNNs: it teaches where to look, whatever the channels."""
    ours, theirs = (functional.normalize(each.square().mean(-1) * mask, dim=-1) for each in (student, teacher))
    return (ours - theirs).square().sum(-1)

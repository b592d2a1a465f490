"""Losses on attention, rebuilt from its queries, keys and values.

So they work with fused kernels, dropout never reaches them, and the cache holds one vector for each token in place of
a map. Rotary and relative positions are no part of these scores.
"""

import math

from torch import Tensor

from hf_distill.errors import DistillError
from hf_distill.losses.logits import IMPOSSIBLE, forward_kl
from hf_distill.losses.registry import on_features

type Projections = tuple[Tensor, ...]
MOST_RELATION_HEADS = 48


@on_features("attention_mse", "token", reads=("query", "key"))
def attention_mse(student: Projections, teacher: Projections, mask: Tensor, heads: tuple[int, int]) -> Tensor:
    """MSE between attention scores before the softmax, as in TinyBERT (Jiao et al. 2019, arXiv:1909.10351).

    For a student with the teacher's heads, beside a hidden term.
    """
    ours, theirs = (_scores(each[0], each[1], _shared(heads)) for each in (student, teacher))
    return ((ours - theirs).square().mean(1) * mask[:, None]).sum(-1) / mask.sum(-1, True).clamp(min=1)


@on_features("attention_kl", "token", reads=("query", "key"))
def attention_kl(student: Projections, teacher: Projections, mask: Tensor, heads: tuple[int, int]) -> Tensor:
    """KL between attention maps, averaged over heads (Sun et al. 2020, MobileBERT, arXiv:2004.02984).

    Unlike the MSE, it ignores the scores of tokens that get no attention.
    """
    return _relation_kl(student, teacher, mask, _shared(heads))


@on_features("minilm", "token", reads=("query", "key", "value"), last_pair_only=True)
def minilm(student: Projections, teacher: Projections, mask: Tensor) -> Tensor:
    """KL of the query-query, key-key and value-value relations of one layer (Wang et al. 2020, arXiv:2012.15828).

    For a student of another width or head count. Both are cut into as many parts as they can share, up to 48.
    """
    shared = math.gcd(student[0].shape[-1], teacher[0].shape[-1])
    heads = max(count for count in range(1, MOST_RELATION_HEADS + 1) if shared % count == 0)
    queries, keys, values = (_relation_kl((s, s), (t, t), mask, heads) for s, t in zip(student, teacher))
    return queries + keys + values


def _relation_kl(student: Projections, teacher: Projections, mask: Tensor, heads: int) -> Tensor:
    padding = ~mask[:, None, None]
    ours, theirs = (_scores(each[0], each[1], heads).masked_fill(padding, IMPOSSIBLE) for each in (student, teacher))
    return forward_kl(ours, theirs, temperature=1.0).mean(1)


def _scores(left: Tensor, right: Tensor, heads: int) -> Tensor:
    """Axes: example, head, left token, right token."""
    left, right = (each.reshape(*each.shape[:2], heads, -1).transpose(1, 2) for each in (left, right))
    return left @ right.mT / math.sqrt(left.shape[-1])


def _shared(heads: tuple[int, int]) -> int:
    if heads[0] != heads[1]:
        raise DistillError(
            f"The student has {heads[0]} attention heads and the teacher {heads[1]}, so their maps cannot be paired. "
            "Use the loss 'minilm', which needs no equal heads."
        )
    return heads[0]

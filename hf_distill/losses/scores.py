"""Losses on outputs that are no classes: the scores of a query's candidates, and embeddings."""

from torch import Tensor
from torch.nn import functional

from hf_distill.losses.logits import IMPOSSIBLE, forward_kl
from hf_distill.losses.registry import on_outputs


@on_outputs("margin_mse")
def margin_mse(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """The squared error of the margin between two candidates, over all pairs (Hofstätter et al. 2020,
    arXiv:2010.02666).

    It keeps the teacher's order and gaps, and leaves the level of the scores free.
    """
    error, count = (student.float() - teacher) * mask, mask.sum(-1)
    spread = (error - (error.sum(-1) / count)[..., None]).square() * mask
    return 2 * spread.sum(-1) / (count - 1).clamp(min=1)


@on_outputs("listwise")
def listwise(student: Tensor, teacher: Tensor, temperature: float, mask: Tensor) -> Tensor:
    """Forward KL over a query's candidates (Cao et al. 2007, ListNet). For when only the top of the list matters."""
    return forward_kl(student.masked_fill(~mask, IMPOSSIBLE), teacher.masked_fill(~mask, IMPOSSIBLE), temperature)


@on_outputs("distance")
def squared_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """Between two embeddings (Reimers and Gurevych 2020, arXiv:2004.09813). The student can then search the teacher's
    index. For unit vectors it is 2 - 2 cos."""
    return (student.float() - teacher).square().sum(-1)


@on_outputs("similarity", same_shape=False)
def similarity(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """The squared error of each embedding's cosines with the others of the batch (after Tung and Mori 2019,
    arXiv:1907.09682). It spends a small student on what retrieval reads, and leaves the vectors free to rotate."""
    ours, theirs = (functional.normalize(each.float().flatten(0, -2), dim=-1) for each in (student, teacher))
    errors = (ours @ ours.T - theirs @ theirs.T).square() * mask.flatten()
    return (errors.sum(-1) / (mask.sum() - 1).clamp(min=1)).view(mask.shape)

"""A language model's logits, which are only ever built for a few tokens at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_distill.errors import DistillError
from hf_distill.losses.logits import mix_softened

LOGITS_IN_A_CHUNK = 2**25
LEAST_REST = 1e-7
"""What float32 can tell from nothing, beside a sum that is close to 1."""


class Targets(ABC):
    """A teacher's answer for each scored token of a batch, the tokens being in one flat row."""

    shape: torch.Size
    """The batch's examples and positions."""

    @abstractmethod
    def beside(self, student: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """The student's logits for these tokens and the teacher's, over the same outcomes."""

    @classmethod
    def __torch_function__(cls, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise DistillError(
            "A language model's logits are never built whole. Compute a value for each token with "
            "`context.student.logits.map(function, context.teacher.logits)`."
        )


class TokenLogits(Targets):
    def __init__(self, states: Tensor, scored: Tensor, project: Callable[[Tensor], Tensor], vocabulary: int) -> None:
        """`states` has the last hidden state of each position, and `project` turns some into their logits."""
        self.states, self.scored, self.project, self.vocabulary = states, scored, project, vocabulary
        self.shape, self._rows = scored.shape, states[scored]
        self.gold_losses: Tensor | None = None
        """The cross-entropy, if a pass over the chunks has computed it on its way."""

    def at(self, part: slice) -> Tensor:
        return self.project(self._rows[part])

    def beside(self, student: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        return _without_padding(student, self.at(part).to(student.device))

    def map(self, function: Callable[..., Tensor], *others: Targets | Tensor) -> Tensor:
        """The function's values at the scored positions of the batch, and 0 at the rest.

        It gets the logits of some tokens, of shape (tokens, vocabulary), and then the same tokens' part of each of
        `others`: a teacher's logits, or a tensor with the batch's shape, such as its labels.
        """
        flat = [each if isinstance(each, Targets) else each[self.scored] for each in others]

        def on_part(logits: Tensor, part: slice) -> Tensor:
            given = []
            for each in flat:
                logits, own = each.beside(logits, part) if isinstance(each, Targets) else (logits, each[part])
                given.append(own)
            return function(logits, *given)

        return self.map_parts(on_part)

    def map_parts(self, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """The backward pass builds each chunk again, but for the last, which it needs first."""

        def chunk(rows: Tensor, part: slice) -> Tensor:
            return function(self.project(rows), part)

        size, count = max(1, LOGITS_IN_A_CHUNK // self.vocabulary), len(self._rows)
        ends = [0, *range(count % size or size, count, size), count]
        pieces = torch.split(self._rows, [end - start for start, end in pairwise(ends)])
        *earlier, last = zip(pieces, map(slice, ends, ends[1:]))
        values = torch.cat([*(checkpoint(chunk, *each, use_reentrant=False) for each in earlier), chunk(*last)])
        return values.new_zeros(*self.shape, *values.shape[1:]).index_put((self.scored,), values)


@dataclass
class TopTokens(Targets):
    """The likeliest tokens, and all the others as one outcome. Merging them can only lower a divergence."""

    ids: Tensor
    log_probabilities: Tensor
    """One more than `ids` for each token: the last is that of all others together."""
    shape: torch.Size

    @staticmethod
    def of(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        every = logits.float().log_softmax(-1)
        ids = every.topk(min(count, every.shape[-1])).indices
        return ids, _merged(every, ids)

    def beside(self, student: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        return _merged(student.log_softmax(-1), self.ids[part]), self.log_probabilities[part]


@dataclass
class Mixture(Targets):
    members: Sequence[TokenLogits]
    weights: Sequence[float]
    temperature: float

    def __post_init__(self) -> None:
        self.shape = self.members[0].shape

    def beside(self, student: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        student, *each = _without_padding(student, *(member.at(part).to(student.device) for member in self.members))
        return student, mix_softened(each, self.weights, self.temperature)


def _merged(log_probabilities: Tensor, ids: Tensor) -> Tensor:
    chosen = log_probabilities.gather(-1, ids)
    return torch.cat([chosen, (-chosen.logsumexp(-1, True).expm1()).clamp(min=LEAST_REST).log()], -1)


def _without_padding(*logits: Tensor) -> Any:
    """One vocabulary may be padded to several sizes, with rows that stand for no token."""
    size = min(each.shape[-1] for each in logits)
    return tuple(each if each.shape[-1] == size else each[..., :size] for each in logits)

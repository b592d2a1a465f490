"""Pairing the tokens of two tokenizers through the characters that they cover."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_distill.losses.logits import IMPOSSIBLE
from hf_distill.serving.windows import characters, first_tokens, last_tokens, own_tokens
from hf_distill.texts import Span, word_spans

UNALIGNED = -1


@dataclass
class Tokenized:
    texts: Sequence[str]
    offsets: Sequence[Span]
    segments: Sequence[int | None]
    """For each token, which of the texts it is from. None for a special token."""
    pieces: Sequence[str]

    @cached_property
    def by_text(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """The positions and the characters of each text's tokens."""
        return list(map(self._of_text, range(len(self.texts))))

    def _of_text(self, segment: int) -> tuple[NDArray[Any], NDArray[Any]]:
        positions = [position for position, each in enumerate(self.segments) if each == segment]
        offsets, pieces = [self.offsets[each] for each in positions], [self.pieces[each] for each in positions]
        return np.array(positions, int), characters(offsets, pieces, self.texts[segment])


def align_tokens(source: Tokenized, target: Tokenized) -> NDArray[np.int64]:
    """Two rows: for each token of `source`, the first and the last token of `target` that share a character with it.

    Special tokens cover no characters: the first is paired with the other's first, and the last with its last.
    """
    aligned = np.full((2, len(source.offsets)), UNALIGNED)
    for (ours, our_spans), (theirs, their_spans) in zip(source.by_text, target.by_text):
        positions = np.append(theirs, UNALIGNED)
        aligned[:, ours] = [positions[find(our_spans, their_spans)] for find in (first_tokens, last_tokens)]
    for edge in (0, -1):
        if source.segments and target.segments and source.segments[edge] is None and target.segments[edge] is None:
            aligned[:, edge] = edge % len(target.segments)
    return aligned


def shared_tokens(source: Tokenized, aligned: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each word's first token, whether the word before is aligned to the same token, and whether the next is."""
    positions, spans = source.by_text[-1]
    first = positions[own_tokens(word_spans(source.texts[-1]), spans)[1]]
    shared = np.zeros((len(aligned), 2), np.int64)
    shared[first[1:], 0] = shared[first[:-1], 1] = np.diff(aligned[first]) == 0
    return shared


@dataclass
class Alignment:
    """A batch's tokens, by their positions in the padded rows."""

    teacher_tokens: Tensor
    """For each of the student's tokens, the teacher's that holds its first character."""
    student_tokens: Tensor
    """For each of the teacher's tokens, the student's that hold its first character and its last."""
    shared: Tensor
    """For each of the student's tokens, see `shared_tokens`."""

    @property
    def covered(self) -> Tensor:
        return self.teacher_tokens != UNALIGNED

    def picked(self, values: Tensor) -> Tensor:
        """What the teacher has for each token, on the student's."""
        return values[torch.arange(len(values), device=values.device)[:, None], self.teacher_tokens]

    def collected(self, logits: Tensor, by_last: bool) -> Tensor:
        """A choice among the teacher's tokens as one among the student's. No token is less likely than the least."""
        receivers = self.student_tokens[:, int(by_last)]
        lost = receivers == UNALIGNED
        chances = logits.masked_fill(lost, IMPOSSIBLE).softmax(-1)
        sums = chances.new_zeros(self.teacher_tokens.shape).scatter_add(1, receivers.clamp(min=0), chances)
        return sums.maximum(chances.masked_fill(lost, 1).amin(-1, True)).clamp(min=1e-30).log()

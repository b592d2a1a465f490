"""Cutting texts into batches that hold little padding."""

from collections.abc import Callable, Hashable, Sequence

PADDING_SHARE, PADDING_TOKENS = 0.05, 32
"""The padding that a batch may hold. Below this, one more call would cost more than the padding does."""


def length_batches(lengths: Sequence[int], most_rows: int, most_tokens: int, pads: bool = True) -> list[list[int]]:
    """Positions in `lengths`, longest first. A text that is longer than `most_tokens` has a batch to itself."""
    batches: list[list[int]] = []
    longest = real = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        rows = len(batches[-1]) + 1 if batches else most_rows + 1
        padded = rows * longest
        allowed = PADDING_TOKENS + PADDING_SHARE * real if pads else 0
        if rows > most_rows or padded > most_tokens or padded - real - length > allowed:
            batches.append([])
            longest, real = length, 0
        batches[-1].append(index)
        real += length
    return batches


def parted(batch: Sequence[int], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """A batch for each kind of row, in the same order."""
    parts: dict[Hashable, list[int]] = {}
    for index in batch:
        parts.setdefault(kind(index), []).append(index)
    return list(parts.values())

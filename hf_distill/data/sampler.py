"""Batches of similar length, in a random order that every process and every resumed run agrees on."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

STEPS_SORTED_TOGETHER = 100
"""Enough to leave little padding, while a row still meets other rows in each epoch."""


class SimilarLengthSampler(Sampler[int]):
    """Stands in for the stock sampler, which draws on the same random numbers as dropout.

    That makes a resumed run take another order, and lets processes on a CPU drift apart and repeat each other's rows.
    """

    def __init__(self, lengths: Sequence[int], rows_per_step: int, seed: int, epoch: Callable[[], int]) -> None:
        self.lengths = np.asarray(list(lengths))
        self.rows_per_step, self.seed, self.epoch = rows_per_step, seed, epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch()])
        rows = random.permutation(len(self))
        # The short step stays last, so that no step straddles two groups.
        rows, rest = np.split(rows, [len(self) - len(self) % self.rows_per_step])
        pools = np.arange(len(rows)) // (self.rows_per_step * STEPS_SORTED_TOGETHER)
        steps = rows[np.lexsort((self.lengths[rows], pools))].reshape(-1, self.rows_per_step)
        return iter([*random.permutation(steps).ravel().tolist(), *rest.tolist()])

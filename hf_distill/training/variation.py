"""Fresh masks and crops in each epoch, drawn so that every process and every resumed run agrees on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import TrainerCallback

from hf_distill.images import IMAGE_COLUMNS
from hf_distill.tasks.base import Batch, Task
from hf_distill.tasks.base.training import Example


class Epoch(TrainerCallback):
    def __init__(self) -> None:
        # Shared, since a loader's workers may outlive an epoch.
        self.number = torch.zeros((), dtype=torch.long).share_memory_()  # type: ignore[no-untyped-call]

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self.number.fill_(-1)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        # For a stream, the Trainer's own count falls behind the passes.
        self.number.fill_(max(int(state.epoch or 0), int(self.number) + 1))


@dataclass
class VaryingCollator:
    """An example's random numbers follow from the seed, the epoch and its own content."""

    collator: Callable[[list[Example]], Batch]
    task: Task
    processor: Any
    seed: int
    epoch: Epoch | None = None
    """None in an evaluation, which is the same each time."""

    def __call__(self, examples: list[Example]) -> Batch:
        turn = 0 if self.epoch is None else int(self.epoch.number) + 1
        generators = (np.random.default_rng([self.seed, turn, _digest(example)]) for example in examples)
        return self.collator([self.task.varied(*each, self.processor, turn > 0) for each in zip(examples, generators)])


def _digest(example: Example) -> int:
    content = next(example[name] for name in ("input_ids", *IMAGE_COLUMNS) if name in example)
    return xxhash.xxh3_64_intdigest(content if isinstance(content, bytes) else np.asarray(content).tobytes())

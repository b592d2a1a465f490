"""Filling the teacher's cache in one pass of large, sorted batches, which is faster than batch by batch."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import datasets
import pyarrow.compute
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForTokenClassification, DataCollatorWithPadding, TrainerCallback
from transformers.trainer_utils import RemoveColumnsCollator

from hf_distill.console import progress
from hf_distill.serving.batching import length_batches
from hf_distill.tasks.base import Batch
from hf_distill.tasks.base.groups import GroupCollator, is_group
from hf_distill.tasks.base.token_batches import TokenCollator
from hf_distill.teachers.cache import CachedTeacher
from hf_distill.teachers.store import cache_folder
from hf_distill.teachers.views import TeacherCollator
from hf_distill.training.sharing import share_rows

STEPS_IN_A_BATCH = 8
"""The most rows at a time, in training batches. Without gradients a row takes a fraction of the memory."""
TOKENS_ON_A_CPU, TOKENS_ON_A_GPU = 2048, 16384
ROWS_MEASURED_AT_A_TIME = 10_000
PADDING_COLLATORS = (DataCollatorWithPadding, DataCollatorForTokenClassification, GroupCollator)


class Prefill(TrainerCallback):
    """Runs after the first step, which shows what the loss reads. Any row that it leaves is a plain miss later."""

    def __init__(self, caches: Sequence[CachedTeacher], consult: Callable[[Batch], object]) -> None:
        self.caches, self.consult = caches, consult
        self.due = False

    def on_train_begin(self, args: Any, *_args: Any, **_kwargs: Any) -> None:
        self.due = True
        for cache in self.caches if args.world_size > 1 else ():
            cache.written = {}

    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_kwargs: Any) -> None:
        due, self.due = self.due, False
        if not (due and self.caches):
            return
        batches_left = (state.max_steps - state.global_step + 1) * args.gradient_accumulation_steps
        # With fewer batches left than an epoch has, some rows are never trained on.
        if self._storing() and _repeats(train_dataloader) and 1 < len(train_dataloader) <= batches_left:
            self._fill(train_dataloader.dataset, train_dataloader.collate_fn, args)
        if args.world_size > 1:
            share_rows(self.caches, cache_folder(args), args.process_index)

    def _storing(self) -> bool:
        return all(cache.stores and cache.is_storing for cache in self.caches)

    def _fill(self, dataset: Any, collate: Any, args: Any) -> None:
        for batch in in_large_batches(dataset, collate, args):
            # The later batches are shorter and may fit. Giving up would leave other processes waiting for the pass.
            with suppress(torch.OutOfMemoryError):
                self.consult(batch)
            if not self._storing():
                break


def in_large_batches(dataset: Any, collate: Any, args: Any) -> Iterable[Batch]:
    """This process's share of the rows."""
    tokens = TOKENS_ON_A_CPU if args.device.type == "cpu" else TOKENS_ON_A_GPU
    batches = length_batches(_lengths(dataset), STEPS_IN_A_BATCH * args.train_batch_size, tokens)
    share = batches[args.process_index :: args.world_size]
    # With a generator of its own, it leaves the random numbers that dropout draws as they would be without it.
    loader = DataLoader(
        dataset,
        batch_sampler=share,
        collate_fn=collate,
        num_workers=args.dataloader_num_workers,
        generator=torch.Generator(),
    )
    return loader if args.disable_tqdm else progress("Running the teacher", loader, leave=False)


def can_prefill(caches: Sequence[CachedTeacher], loader: Any) -> bool:
    """Whether what the teachers compute for these rows now is found again when they are trained on."""
    return bool(caches) and all(cache.is_storing for cache in caches) and _repeats(loader)


def _repeats(loader: Any) -> bool:
    """Whether a row is sure to give the teacher the same tokens each time, whichever rows share its batch."""
    if not isinstance(loader, DataLoader):
        return False
    dataset: Any = loader.dataset
    collator: Any = loader.collate_fn
    while isinstance(collator, RemoveColumnsCollator | TeacherCollator):
        collator = collator.collator if isinstance(collator, TeacherCollator) else collator.data_collator
    stored = isinstance(dataset, list) or (isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom")
    pads = type(collator) in PADDING_COLLATORS and getattr(collator, "padding", True) in (True, "longest")
    on_the_right = type(collator) is TokenCollator or (pads and collator.tokenizer.padding_side == "right")
    return bool(stored and on_the_right and "input_ids" in dataset[0])


def _lengths(dataset: Any) -> list[int]:
    if is_group(dataset[0]):
        return [len(row["input_ids"]) * max(map(len, row["input_ids"])) for row in dataset]
    if isinstance(dataset, list):
        return [len(row["input_ids"]) for row in dataset]
    chunks = dataset.with_format("arrow", ["input_ids"]).iter(ROWS_MEASURED_AT_A_TIME)
    return [n for chunk in chunks for n in pyarrow.compute.list_value_length(chunk["input_ids"]).to_pylist()]

"""Batches stay on the host until they are checked and counted, so that a step never waits for the device."""

from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from transformers import TrainerCallback

from hf_distill.calling import on_device
from hf_distill.tasks.base import Batch


class Transfer(TrainerCallback):
    def __init__(self) -> None:
        self._sent: dict[int, tuple[Tensor, int, Tensor]] = {}

    def on_train_begin(self, *_args: Any, train_dataloader: Any, **_kwargs: Any) -> None:
        if isinstance(train_dataloader, DataLoaderShard):  # the other kind broadcasts its batches, on the device
            train_dataloader.device = None

    def send(self, batches: list[dict[str, Any]], device: torch.device) -> list[dict[str, Any]]:
        """One optimizer step's batches, on the device."""
        moved: list[dict[str, Any]] = on_device(batches, device)
        self._sent = {
            id(value): (value, value._version, original[name])
            for original, batch in zip(batches, moved)
            for name, value in batch.items()
            if isinstance(value, Tensor)
        }
        return moved

    def originals(self, batch: Batch) -> Batch:
        """The batch as the host still holds it, unless a subclass has changed any of it since."""
        found = {}
        for name, value in batch.items():
            if isinstance(value, Tensor):
                _, version, original = self._sent.get(id(value), (None, None, value))
                if version is None or version != value._version:
                    return batch
                found[name] = original
        return {**batch, **found}

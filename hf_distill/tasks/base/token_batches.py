"""Padding a language model's tokenized rows into a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array
from hf_distill.serving.sequences import padded
from hf_distill.tasks.base.training import Example, label_of


@dataclass
class TokenCollator:
    """Pads on the right, also for a tokenizer that has no padding token."""

    tokenizer: Any
    labels_are_inputs: bool

    def __call__(self, examples: list[Example]) -> dict[str, Tensor]:
        rows = [_unpadded(each, self.labels_are_inputs) for each in examples]
        ids, labels = (torch.from_numpy(padded(column, NO_LABEL)) for column in zip(*rows))
        real = ids != NO_LABEL
        return {
            "input_ids": ids.where(real, padding_id(self.tokenizer)),
            "attention_mask": real.long(),
            "labels": labels,
        }


def _unpadded(example: Example, labels_are_inputs: bool) -> tuple[Array, Array]:
    ids, labels = np.asarray(example["input_ids"]), label_of(example)
    real = np.asarray(example.get("attention_mask", np.ones_like(ids))) > 0
    if not labels_are_inputs:
        return ids[real], np.asarray(labels)
    return ids[real], np.asarray(ids if labels is None else labels)[real]


def padding_id(tokenizer: Any) -> int:
    """The lower of the two, since a teacher has no row for a padding token that was added to the student's."""
    return min((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), default=0)

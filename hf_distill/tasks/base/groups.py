"""Examples that hold several texts, each a row of its own for the model: a query's candidates, or a pair to embed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_distill.losses.logits import NO_LABEL
from hf_distill.tasks.base.training import LABEL_COLUMNS, Batch, Example, Trained, Unit, among, label_of, real_tokens

MEMBERS = "members"
"""In a batch: for each example, the numbers of its rows, padded with -1."""
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")


def is_group(example: Example) -> bool:
    ids = example.get("input_ids", ())
    return len(ids) > 0 and not isinstance(ids[0], int) and getattr(ids[0], "ndim", 1) > 0


def model_rows(examples: Sequence[Example]) -> list[Example]:
    """A group's lists are shared out among its rows, and its other values repeated."""
    rows: list[Example] = []
    for example in examples:
        if not is_group(example):
            rows.append(example)
            continue
        size = len(example["input_ids"])
        lists = {name for name, value in example.items() if getattr(value, "ndim", isinstance(value, list))}
        shared = {name: value for name, value in example.items() if name not in lists}
        own = {name: example[name] for name in lists if len(example[name]) == size}
        rows += [shared | {name: values[row] for name, values in own.items()} for row in range(size)]
    return rows


def regrouped(columns: Any, sizes: Sequence[int]) -> dict[str, list[Any]]:
    """A tokenizer's rows as groups of these sizes, each with the length of its longest."""
    ends = list(accumulate(sizes))
    groups = {name: [values[end - size : end] for size, end in zip(sizes, ends)] for name, values in columns.items()}
    return groups | {"length": [max(map(len, ids)) for ids in groups["input_ids"]]}


def members(batch: Batch) -> Tensor:
    """Under another collator, each row is an example."""
    if MEMBERS in batch:
        return batch[MEMBERS]
    tokens = real_tokens(batch)
    return torch.arange(len(tokens), device=tokens.device)[:, None]


def mean_over_members(values: Tensor, rows: Tensor) -> Tensor:
    return (values * (rows >= 0)).sum(-1) / (rows >= 0).sum(-1)


@dataclass
class GroupCollator:
    tokenizer: Any

    def __call__(self, examples: list[Example]) -> dict[str, Tensor]:
        rows = [{name: row[name] for name in TOKEN_COLUMNS if name in row} for row in model_rows(examples)]
        sizes = [len(example["input_ids"]) if is_group(example) else 1 for example in examples]
        batch = {**self.tokenizer.pad(rows, return_tensors="pt")}
        batch[MEMBERS] = pad_sequence(list(torch.split(torch.arange(len(rows)), sizes)), True, -1)
        if any(name in examples[0] for name in LABEL_COLUMNS):
            labels = [torch.tensor(label_of(example), dtype=torch.float32) for example in examples]
            batch["labels"] = pad_sequence(labels, True, NO_LABEL) if labels[0].ndim else torch.stack(labels)
        return batch


class Grouped(Trained):
    own_keys = (MEMBERS,)

    def collator(self, processor: Any) -> Any:
        return GroupCollator(processor)

    def unit_masks(self, batch: Batch, real_examples: Tensor | None = None) -> dict[Unit, Tensor]:
        rows, tokens = members(batch), real_tokens(batch)
        examples = tokens.new_ones(len(rows)) if real_examples is None else real_examples
        if real_examples is not None:
            tokens = among(tokens, torch.isin(torch.arange(len(tokens), device=rows.device), rows[real_examples]))
        labelled = self.labelled(batch) if "labels" in batch else torch.zeros_like(examples)
        return {"example": examples, "token": tokens, "label": labelled & examples}

    def by_example(self, values: Tensor, batch: Batch) -> Tensor:
        rows = members(batch)
        return mean_over_members(values[rows], rows)

    def predictions(self, outputs: Any, batch: Batch) -> list[Tensor]:
        """Axes: example, text and output. A text that an example lacks has -100."""
        rows = members(batch)
        return [outputs[self.output_names[0]].float()[rows].masked_fill(rows[..., None] < 0, NO_LABEL)]

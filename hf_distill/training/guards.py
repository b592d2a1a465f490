"""Checks that stop a run which would train without complaint and learn the wrong thing."""

import difflib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import datasets
import pyarrow.compute
import torch
from torch import nn
from transformers import DataCollatorWithFlattening

from hf_distill.classes import are_placeholders, class_names, find_classes
from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Task
from hf_distill.tasks.base.training import LABEL_COLUMNS

ROWS_AT_A_TIME = 10_000
NOT_LABELS = ("id", "idx", "index", "length")


def check_dataset_labels(dataset: Any, student: Any, teachers: Sequence[Any], task: Task, needs_labels: bool) -> None:
    """Check the whole column before the first step. Other kinds of data set are checked batch by batch."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return
    names = [task.label_names[0], *(LABEL_COLUMNS if task.label_names[0] in LABEL_COLUMNS else ())]
    column = next((name for name in names if name in dataset.column_names), None)
    if column is None:
        if needs_labels:
            raise DistillError(
                f"The loss uses gold labels alone, but no column is named {names[len(names) > 1]!r} "
                f"({listed(dataset.column_names)}). Rename the labels' column, or give a teacher and an alpha above 0."
            )
        numbers = [name for name, each in dataset.features.items() if "int" in getattr(each, "dtype", "")]
        if task.has_classes and (likely := [name for name in numbers if name not in NOT_LABELS]):
            warnings.warn(
                f"No column is named {names[len(names) > 1]!r}, so the student learns from the teacher alone. "
                f"If {likely[0]!r} holds gold labels, rename it.",
                stacklevel=2,
            )
        return
    for rows in dataset.with_format("arrow", [column]).iter(ROWS_AT_A_TIME):
        cells = rows[column].combine_chunks()
        is_nested = hasattr(cells, "flatten")
        values = cells.flatten() if is_nested else cells
        if cells.null_count or values.null_count or "string" in str(values.type):
            raise DistillError(
                f"The column {column!r} holds text or empty cells. The trainer takes numbers, with -100 for a row "
                "that has no label; `distill()` takes names."
            )
        labels = torch.tensor(values.to_numpy(zero_copy_only=False))
        is_even = is_nested and len(pyarrow.compute.list_value_length(cells).unique()) == 1
        task.check_labels(labels.view(len(cells) if is_even else 1, -1) if is_nested else labels, student)
    if not task.has_classes:
        return
    # A student with placeholders takes the teacher's classes by position, so then those are the ones to agree with.
    named = [names for names in map(class_names, (student, *teachers)) if names and not are_placeholders(names)]
    in_data = getattr(getattr(dataset.features[column], "feature", dataset.features[column]), "names", None)
    if in_data and named and any(found not in (None, i) for i, found in enumerate(find_classes(in_data, named[0]))):
        raise DistillError(
            f"The data numbers its classes {listed(in_data)}, and the model {listed(named[0])}. Labels index the "
            "student's classes: renumber them with `dataset.align_labels_with_mapping(label2id, ...)`."
        )


def check_tokenized(examples: Sequence[Mapping[str, Any]], task: Task) -> None:
    """For rows that our own collator is to pad."""
    if task.main_input == "input_ids" and any("input_ids" not in example for example in examples):
        raise DistillError(
            f"The rows have {listed(examples[0])}, and no 'input_ids'. Tokenize them first, with "
            "`dataset.map(lambda rows: tokenizer(rows['text'], truncation=True), batched=True)`, or use `distill()`."
        )


def check_term_names(declared: Collection[str], returned: Collection[str]) -> None:
    """A declared term may be left out at some steps, so only a near miss counts as a slip."""
    absent = {*declared} - {*returned, "soft", "hard", "hidden"}
    for name in {*returned} - {*declared}:
        if guess := difflib.get_close_matches(name, absent, n=1, cutoff=0.8):
            raise DistillError(
                f"extra_losses returns {name!r}, and `terms` declares {guess[0]!r}. Spell them alike, or declare both."
            )


def check_collator(collator: Any) -> None:
    if isinstance(collator, DataCollatorWithFlattening):
        raise DistillError(
            "DataCollatorWithFlattening joins a batch into one row, in which the examples would see each other. "
            "Use a collator that pads, not one that packs."
        )


@contextmanager
def watching(models: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    """A list of those among the models that run inside the block."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.register_forward_pre_hook(lambda module, _: called.append(module)))
        yield called

"""Checks that stop a run which would train without complaint and learn the wrong thing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import datasets
import torch
from torch import nn
from transformers import DataCollatorWithFlattening

from hf_distill.classes import are_placeholders, class_names, find_classes
from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Task

LABEL_COLUMNS = ("label", "labels")


def check_dataset_labels(dataset: Any, student: Any, teachers: Sequence[Any], task: Task, needs_labels: bool) -> None:
    """Check the whole column before the first step. Other kinds of data set are checked batch by batch."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return
    column = next((name for name in LABEL_COLUMNS if name in dataset.column_names), None)
    if column is None:
        if needs_labels:
            raise DistillError(
                f"The loss uses gold labels alone, but no column is named 'label' ({listed(dataset.column_names)}). "
                "Rename the column of labels, or give a teacher and an alpha above 0."
            )
        return
    labels = dataset.with_format(None)[column][:]
    if any(label is None or isinstance(label, str) for label in labels):
        raise DistillError(
            f"The column {column!r} holds text or empty cells. The trainer takes class numbers, with -100 for a row "
            "that has no label; `distill()` takes names."
        )
    task.check_labels(torch.tensor(labels), student)
    # A student with placeholders takes the teacher's classes by position, so then those are the ones to agree with.
    named = [names for names in map(class_names, (student, *teachers)) if names and not are_placeholders(names)]
    in_data = getattr(dataset.features[column], "names", None)
    if in_data and named and any(found not in (None, i) for i, found in enumerate(find_classes(in_data, named[0]))):
        raise DistillError(
            f"The data numbers its classes {listed(in_data)}, and the model {listed(named[0])}. Labels index the "
            "student's classes: renumber them with `dataset.align_labels_with_mapping(label2id, ...)`."
        )


def check_collator(collator: Any) -> None:
    if isinstance(collator, DataCollatorWithFlattening):
        raise DistillError(
            "DataCollatorWithFlattening joins a batch into one row, for which a classifier gives one answer. "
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

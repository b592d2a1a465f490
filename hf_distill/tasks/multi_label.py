"""Any number of labels for each text. A gold label is a tuple of class numbers."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from hf_distill.data.cells import as_class, as_number, has_no_label, is_blank, split_names, unpacked
from hf_distill.data.columns import (
    cells,
    find_label,
    first_named,
    holds,
    holds_several,
    informative,
    matching_column,
    named_column,
    repeats,
)
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import Rows
from hf_distill.data.table import LABEL_NAMES, Row, Table
from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.losses.logits import NO_LABEL, mix_softened
from hf_distill.losses.registry import Loss
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base import Batch, Outputs, Task
from hf_distill.tasks.base.groups import is_group
from hf_distill.tasks.base.judging import NOTHING, f1
from hf_distill.tasks.base.reading import Number, Reader, present
from hf_distill.tasks.base.training import Example, label_of

POSITIVES_FOR_OWN_THRESHOLD = 50
FLAGS_BESIDE_A_CLASS = 4
"""So few columns of 0 and 1 may only describe a row whose class is in another column."""


class MultiLabel(Task):
    name, pipeline_tag, exported_as = "multi-label", "text-classification", "text-classification"
    model_class, head = AutoModelForSequenceClassification, "SequenceClassification"
    problem_type = "multi_label_classification"
    has_classes = True
    soft_losses = ("kl", "reverse_kl", "jsd", "mse")
    main_metric, metrics = "micro_f1", ("micro_f1", "macro_f1")

    def soft_labels_sum_to_one(self) -> bool:
        return False

    def fits(self, head: Head) -> bool:
        return super().fits(head) and head.outputs != 1

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        """One column of lists, or a column of 0 and 1 for each label."""
        if named and not any(matching_column(table, named) for table in tables):
            wide = max(tables, key=lambda table: len(table.columns))
            return tuple(named_column(wide, name.strip(), "label_column") for name in named.split(","))
        for table in () if named else tables:
            others = informative(column for column in table.columns if column not in texts)
            flags = [name for name in others if not cells(table, name) or holds(table, name, _is_flag)]
            rivals = [name for name in others if name not in flags and repeats(table.peek(), name)]
            if len(flags) > (FLAGS_BESIDE_A_CLASS if rivals else 1) and not first_named(others, LABEL_NAMES):
                return tuple(flags)
        return present(find_label(tables, texts, named, ("labels", "tags")))

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return len(labels) != 1 or holds_several(table, labels[0])

    def are_plain_classes(self, table: Table, labels: Sequence[str], splits: Iterable[Rows]) -> bool:
        """Lists of one, as doccano exports a project in which each text has one class."""
        gold = (label for rows in splits for label in rows.labels[rows.labelled])
        lists = (each for each in map(unpacked, cells(table, labels[0])) if isinstance(each, list))
        return len(labels) == 1 and all(len(each) == 1 for each in chain(lists, gold))

    def declared_classes(self, tables: Sequence[Table], labels: Sequence[str]) -> list[str] | None:
        return list(labels) if len(labels) > 1 else super().declared_classes(tables, labels)

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        read = _from_flags(table, labels) if len(labels) > 1 else _from_list(table, labels[0] if labels else "")
        return lambda row, text: (text, None if (names := read(row)) is None else tuple(map(number, names)))

    def renumbered(self, label: Any, numbers: Sequence[int]) -> Any:
        return tuple(sorted({numbers[each] for each in label}))

    def training_label(self, label: Any, classes: Sequence[str]) -> Any:
        return [float(NO_LABEL if label is None else number in label) for number in range(len(classes))]

    def suits_example(self, example: Example) -> bool:
        label = label_of(example)
        if is_group(example):
            return False
        by_token = isinstance(label, list) and len(label) == len(example.get("input_ids", ())) and type(label[0]) is int
        return label is None or (isinstance(label, list) and not by_token and {*label} <= {0, 1, NO_LABEL})

    def check_labels(self, labels: Tensor, model: Any) -> None:
        classes = getattr(getattr(model, "config", None), "num_labels", labels.shape[-1])
        if labels.shape[1:] != (classes,) or ((labels != NO_LABEL) & ((labels < 0) | (labels > 1))).any():
            raise DistillError(
                f"The labels have shape {tuple(labels.shape)}, but multi-label takes a 0 or a 1 for each of the "
                f"student's {classes} classes, and {NO_LABEL} where that is not known. `distill()` also takes lists."
            )

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        """Each label is a choice between two classes. The mean over the labels keeps it on the hard term's scale."""
        as_classes = _as_two_classes if "temperature" in loss.parameters else lambda logits: logits[..., None]
        return loss(as_classes(student["logits"]), as_classes(teacher["logits"]), **known).mean(-1)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        targets = batch["labels"].float().clamp(min=0) * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(student["logits"].float(), targets, reduction="none")

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        return mix_softened(list(map(_as_two_classes, outputs)), weights, temperature).diff()[..., 0]

    def needs_calibration(self, gold: Sequence[Any]) -> bool:
        return any(gold)

    def calibrate(self, decoder: Any, outputs: Sequence[Any], gold: Sequence[Any]) -> dict[str, Any]:
        """The threshold with the best micro-F1, and then its own for each label that has the rows to tell."""
        scores, truth = decoder.probabilities(np.array(outputs)), _as_flags(gold, len(decoder.labels))
        order = np.argsort(-scores, axis=None, kind="stable")
        reached = f1(truth.ravel()[order].cumsum(), np.arange(1, order.size + 1) + truth.sum())
        thresholds = [_after(scores.ravel()[order], int(reached.argmax()))] * truth.shape[1]
        for label in np.flatnonzero(truth.sum(0) >= POSITIVES_FOR_OWN_THRESHOLD):
            order = np.argsort(-scores[:, label], kind="stable")
            # One more prediction raises F1 if it is right more often than half of F1.
            gains = (truth[order, label] - reached.max() / 2).cumsum()
            thresholds[label] = _after(scores[order, label], int(gains.argmax()))
        return {"thresholds": thresholds}

    def likeliest(self, probabilities: Array) -> Any:
        return tuple(np.flatnonzero(probabilities >= 0.5).tolist())

    def decide(self, decoder: Any, outputs: Sequence[Any]) -> list[Any]:
        return [tuple(np.flatnonzero(row).tolist()) for row in decoder.chosen(np.array(outputs))]

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """For each class: 1 if it is predicted, plus 2 if it is gold."""
        return _as_flags(answers, len(classes)) + 2 * _as_flags(gold, len(classes))

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        rows, classes = np.nonzero(tallies)
        correct = np.bincount(classes, weights[rows] * (tallies[rows, classes] == 3), tallies.shape[1])
        involved = np.bincount(classes, weights[rows], tallies.shape[1]) + correct
        each = f1(correct, involved)[involved > 0]
        return {
            "micro_f1": float(f1(correct.sum(), involved.sum())),
            "macro_f1": float(each.mean()) if len(each) else 1.0,
        }

    def errors(self, tallies: Array) -> Array:
        return np.isin(tallies, (1, 2)).sum(1)

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        usual = (np.arange(tallies.shape[1]) == (tallies > 1).sum(0).argmax()).astype(tallies.dtype)
        return 3 * usual, 2 * usual

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return ", ".join(decoder.labels[each] for each in label) or NOTHING

    def matched(self, answer: Any, gold: Any) -> list[tuple[int, int]]:
        return [(answer[0], gold[0])] if len(answer) == len(gold) == 1 else []

    def confusions(self, answer: Any, gold: Any, classes: Sequence[str]) -> list[tuple[str, str]]:
        named = {each: classes[each] for each in sorted({*answer, *gold})}
        return [
            (name if each in gold else NOTHING, name if each in answer else NOTHING) for each, name in named.items()
        ]


def _from_list(table: Table, column: str) -> Any:
    names, lists = table.class_names.get(column), list(map(unpacked, cells(table, column)))
    sizes = {len(each) if isinstance(each, list) and all(map(_is_flag, each)) else 0 for each in lists}
    is_vector = len(sizes) == 1 and min(sizes) > 1
    if names is not None:  # then they are class numbers, unless one comes twice
        is_vector = is_vector and sizes == {len(names)} and any(len({*each}) < len(each) for each in lists)

    def read(row: Row) -> list[str] | None:
        if has_no_label(cell := unpacked(row.get(column))):
            return None
        items = cell if isinstance(cell, list) else split_names(cell) if isinstance(cell, str) else [cell]
        if is_vector:
            return [names[position] if names else str(position) for position, item in enumerate(items) if _flag(item)]
        return [name for item in items if (name := as_class(item, names)) is not None]

    return read


def _from_flags(table: Table, columns: Sequence[str]) -> Any:
    # In a sheet that only ticks what applies, a row without a tick has none of the labels.
    has_zeros = not all(columns) or any(_flag(cell) == 0 for column in columns for cell in cells(table, column))

    def read(row: Row) -> list[str] | None:
        filled = {column: row[column] for column in columns if not is_blank(row.get(column))}
        if has_zeros and all(map(has_no_label, filled.values())):
            return None
        if strays := [column for column, cell in filled.items() if _flag(cell) is None]:
            raise DistillError(f"The column {strays[0]!r} holds {filled[strays[0]]!r:.60}. Use 0 or 1.")
        return [column for column, cell in filled.items() if _flag(cell)]

    return read


def _flag(cell: Any) -> float | None:
    return number if (number := as_number(cell)) in (0, 1) else None


def _is_flag(cell: Any) -> bool:
    return _flag(cell) is not None


def _as_two_classes(logits: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(logits), logits], -1)


def _as_flags(labels: Sequence[Any], count: int) -> Array:
    flags = np.zeros((len(labels), count), np.int8)
    for row, label in zip(flags, labels):
        row[list(label)] = 1
    return flags


def _after(descending: Array, last: int) -> float:
    """A threshold halfway between the last score that passes and the next."""
    return float(descending[last : last + 2].mean())

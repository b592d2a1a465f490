"""One class for each input, whether that is a text or an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hf_distill.data.cells import as_class, unpacked
from hf_distill.data.columns import cells, has_fractions, holds, holds_several
from hf_distill.data.inputs import Columns
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError, listed
from hf_distill.heads import Head
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array, Decoder, softmax
from hf_distill.tasks.base import Task
from hf_distill.tasks.base.judging import f1
from hf_distill.tasks.base.reading import Number, Reader

MOST_NUMBERS_AS_CLASSES = 12
"""Half stars are classes. More values than this, with fractions among them, are a quantity."""


class Classifying(Task):
    problem_type = "single_label_classification"
    has_classes = takes_class_weights = takes_metric = has_confidence = True
    main_metric, metrics = "accuracy", ("accuracy", "macro_f1")

    def fits(self, head: Head) -> bool:
        return super().fits(head) and head.outputs != 1

    def soft_labels_sum_to_one(self) -> bool:
        return True

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        if not labels:
            return True
        is_quantity = has_fractions(table, labels[0]) and len({*cells(table, labels[0])}) > MOST_NUMBERS_AS_CLASSES
        return not (is_quantity or holds_several(table, labels[0]) or holds(table, labels[0], _is_record))

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        column = labels[0] if labels else ""
        names = table.class_names.get(column)

        def example(row: Row, value: Any) -> tuple[Any, Any]:
            if isinstance(items := unpacked(cell := row.get(column)), list) and len(items) < 2:
                cell = next(iter(items), None)  # as doccano exports one class, or none
            if isinstance(cell, list | dict):
                raise DistillError(f"A label is {cell!r:.60}. Give each text one class, or use --task multi-label.")
            return value, None if (spelling := as_class(cell, names)) is None else number(spelling)

        return example

    def renumbered(self, label: Any, numbers: Sequence[int]) -> Any:
        return numbers[label]

    def training_label(self, label: Any, classes: Sequence[str]) -> Any:
        return NO_LABEL if label is None else label

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 1 or labels.is_floating_point():
            raise DistillError(
                f"The labels have shape {tuple(labels.shape)} and type {labels.dtype}, but {self.name} takes one "
                "integer for each example. Use class numbers and a collator that pads, not one that packs; or name "
                "another `task`."
            )
        check_class_numbers(labels, model)

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return np.argmax(outputs, -1).tolist()

    def confidence(self, decoder: Decoder, outputs: Sequence[Any]) -> Array:
        return softmax(np.array(outputs)).max(-1)

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        return np.array([answers, gold], int).T

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        (predicted, gold), count = tallies.T, tallies.max() + 1
        correct = np.bincount(gold, weights * (predicted == gold), count)
        involved = np.bincount(gold, weights, count) + np.bincount(predicted, weights, count)
        return {
            "accuracy": float(correct.sum() / weights.sum()),
            "macro_f1": float(f1(correct, involved)[involved > 0].mean()),
        }

    def errors(self, tallies: Array) -> Array:
        return (tallies[:, 0] != tallies[:, 1]).astype(float)

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        usual = np.bincount(tallies[:, 1]).argmax()
        return np.array([usual, usual]), np.array([min({*tallies.ravel()} - {usual}, default=usual + 1), usual])

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return decoder.labels[label]

    def confusions(self, answer: Any, gold: Any, classes: Sequence[str]) -> list[tuple[str, str]]:
        return [(classes[gold], classes[answer])]

    def matched(self, answer: Any, gold: Any) -> list[tuple[int, int]]:
        return [(answer, gold)]

    def points_lost(self, decoder: Decoder, exact: Sequence[Any], other: Sequence[Any], gold: Sequence[Any]) -> float:
        """A row without a label counts as far as the exact model believes in each answer."""
        truth, rows = softmax(np.array(exact)), np.arange(len(gold))
        for row, label in enumerate(gold):
            if label is not None:
                truth[row] = np.arange(truth.shape[1]) == label
        return float(100 * (truth[rows, np.argmax(exact, -1)] - truth[rows, np.argmax(other, -1)]).mean(dtype=float))


def check_class_numbers(labels: Tensor, model: Any) -> None:
    classes = getattr(getattr(model, "config", None), "num_labels", None)
    if classes and len(strays := labels[(labels != NO_LABEL) & ((labels < 0) | (labels >= classes))]):
        raise DistillError(
            f"The data has the labels {listed(sorted(set(strays.tolist())))}, but the student has {classes} classes. "
            f"Number them from 0 to {classes - 1}, with {NO_LABEL} for a row that has no label."
        )


def _is_record(cell: Any) -> bool:
    return isinstance(unpacked(cell), dict)

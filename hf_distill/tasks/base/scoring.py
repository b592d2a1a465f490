"""A number for each row, whether that is the model's output or the cosine of two embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_distill.data.cells import as_number, has_no_label
from hf_distill.data.rows import Rows
from hf_distill.data.table import Row
from hf_distill.errors import DistillError
from hf_distill.serving.decoders.base import Array
from hf_distill.tasks.base import Task

SCORE_NAMES = ("label", "score", "similarity", "similarityscore", "rating", "target")


class Scoring(Task):
    main_metric, takes_metric = "spearman", True

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        return np.array([answers, gold], float).T

    def errors(self, tallies: Array) -> Array:
        return np.abs(tallies[:, 0] - tallies[:, 1])


def without_hidden_labels(splits: Mapping[str, Rows]) -> dict[str, Rows]:
    """The Hub hides a test set's labels as -1."""
    return {name: rows.relabelled(lambda _: None) if {*rows.gold()} == {-1} else rows for name, rows in splits.items()}


def is_number(cell: Any) -> bool:
    return as_number(cell) is not None or has_no_label(cell)


def read_number(row: Row, labels: Sequence[str]) -> float | None:
    if not labels or has_no_label(cell := row.get(labels[0])):
        return None
    if (number := as_number(cell)) is None:
        raise DistillError(f"The label {cell!r:.60} is no plain number. Write it as 1234.5, or leave its cell empty.")
    return number

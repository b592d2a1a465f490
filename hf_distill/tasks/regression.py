"""A number for each text, or for each pair of texts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from hf_distill.console import say
from hf_distill.data.columns import find_label, first_named, holds
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import Rows
from hf_distill.data.table import Table
from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base import Batch, Outputs
from hf_distill.tasks.base.groups import is_group
from hf_distill.tasks.base.judging import correlations
from hf_distill.tasks.base.reading import Number, Reader, Teacher, present
from hf_distill.tasks.base.scoring import SCORE_NAMES, Scoring, is_number, read_number, without_hidden_labels
from hf_distill.tasks.base.training import Example, label_of, weighted_mean

SAME_SCALE, NEGLIGIBLE = 2.0, 0.1
"""A teacher is on the labels' scale unless stretching them halves its squared error, by a tenth of their variance."""


class Regression(Scoring):
    name, pipeline_tag, exported_as = "regression", "text-classification", "text-classification"
    model_class, head = AutoModelForSequenceClassification, "SequenceClassification"
    problem_type, fixed_outputs = "regression", ("LABEL_0",)
    soft_losses = ("mse",)
    metrics = ("spearman", "pearson", "rmse")
    variants = 3

    def fits(self, head: Head) -> bool:
        return super().fits(head) and (head.outputs in (None, 1) or head.problem_type == self.problem_type)

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        by_name = first_named((column for table in tables for column in table.columns), SCORE_NAMES)
        return present(find_label(tables, texts, named, SCORE_NAMES, is_number) or by_name)

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return not labels or holds(table, labels[0], is_number)

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        return lambda row, text: (text, read_number(row, labels))

    def in_teachers_units(self, splits: Mapping[str, Rows], teacher: Teacher | None) -> Mapping[str, Rows]:
        """A cross-encoder may give logits for labels from 0 to 5, and then the two terms would pull apart."""
        splits = without_hidden_labels(splits)
        given = (splits[name] for name in ("train", "validation", "test") if name in splits)
        rows = next((each for each in given if each.labelled.sum() > 1), None)
        if teacher is None or rows is None or len(sample := rows[rows.labelled].glimpse()) < 2:
            return splits
        outputs, labels = teacher(sample.inputs()), np.array(sample.gold())
        if outputs.shape[1] != 1:
            raise DistillError(f"The teacher has {outputs.shape[1]} outputs, and a row one label. Use the trainer.")
        scores = outputs[:, 0].astype(float)
        if (slope := _stretch(labels, scores)) is None:
            return splits
        # Rounded, so that another machine's last digits leave the data's fingerprint as it is.
        # The shift goes by the rounded slope and the scores' spread, since labels far from zero magnify any error.
        slope, digits = float(f"{slope:.2g}"), 1 - math.floor(math.log10(scores.std() or 1))
        shift = round(float(scores.mean() - slope * labels.mean()), digits)
        say(f"The teacher is on another scale than the labels, which are read as {slope:g} x label {shift:+g}.")
        return {name: each.relabelled(lambda label: slope * label + shift) for name, each in splits.items()}

    def check_mixable(self, rows: Rows, first: Teacher | None, other: Teacher, role: str) -> None:
        inputs = (sample := (rows if first else rows[rows.labelled]).glimpse()).inputs()
        reference, outputs = np.ravel(first(inputs) if first else sample.gold()), np.ravel(other(inputs))
        if _stretch(reference.astype(float), outputs.astype(float)) is not None:
            raise DistillError(
                f"The scores of {role} run from {outputs.min():.3g} to {outputs.max():.3g}, and the run's from "
                f"{reference.min():.3g} to {reference.max():.3g}, so their mean would be on neither scale. Drop it."
            )

    def training_label(self, label: Any, classes: Sequence[str]) -> Any:
        return float(NO_LABEL if label is None else label)

    def suits_example(self, example: Example) -> bool:
        return not is_group(example) and not isinstance(label_of(example), list)

    def check_labels(self, labels: Tensor, model: Any) -> None:
        outputs = getattr(getattr(model, "config", None), "num_labels", None)
        if outputs and labels.shape[1:] not in ((outputs,), () if outputs == 1 else None):
            raise DistillError(
                f"The labels have shape {tuple(labels.shape)}, but the student has {outputs} output(s). "
                f"Give each example a number for each, with {NO_LABEL} or NaN where there is none."
            )

    def labels(self, batch: Batch) -> Tensor:
        return torch.where(batch["labels"].isnan(), NO_LABEL, batch["labels"].float())

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        labels = self.labels(batch)
        return (student["logits"].float().view(labels.shape) - labels).square()

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        return weighted_mean(outputs, weights)

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return [float(scores[0]) for scores in outputs]

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        error = np.sqrt(np.average(self.errors(tallies) ** 2, weights=weights))
        return correlations(tallies[:, 0], tallies[:, 1], weights) | {"rmse": float(error)}

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return f"{label:.3g}"


def _stretch(labels: Array, scores: Array) -> float | None:
    """The factor that takes the labels to the scores' scale, or None if they are on it."""
    slope = float(scores.std() / labels.std()) if labels.std() else 1.0
    shift = scores.mean() - slope * labels.mean()
    as_given, stretched = (np.mean((scores - each) ** 2) for each in (labels, slope * labels + shift))
    # The training has a message for scores that are not finite.
    return slope if as_given > SAME_SCALE * stretched + NEGLIGIBLE * labels.var() and np.isfinite(as_given) else None

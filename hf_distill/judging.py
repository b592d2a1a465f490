"""Scoring any model on rows, the same way for an epoch's choice, the export's checks and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_distill.classes import class_order
from hf_distill.console import progress
from hf_distill.data.rows import Rows
from hf_distill.serving.model import Model
from hf_distill.tasks.base import Task

MOST_INPUTS_AT_A_TIME = 1024


@dataclass
class Judge:
    """Gold labels and answers number their classes as `classes` does, whatever the model's own order."""

    task: Task
    model: Model
    classes: Sequence[str]
    batch_size: int = 32

    def outputs(self, inputs: Sequence[Any], gold: Sequence[Any], description: str = "") -> list[Any]:
        """A description turns on a progress bar."""
        size, kept = min(self.model.decoder.inputs_at_a_time, MOST_INPUTS_AT_A_TIME), []
        starts = range(0, len(inputs), size)
        for start in progress(description, starts) if description else starts:
            outputs = self.model.outputs(inputs[start : start + size], self.batch_size)
            kept.extend(self.task.kept(outputs, gold[start : start + size]))
        return kept

    def answers(self, outputs: Sequence[Any]) -> list[Any]:
        answers = self.task.decide(self.model.decoder, outputs)
        order = self._order()
        return [self.task.renumbered(each, np.argsort(order).tolist()) for each in answers] if order else answers

    def main_score(self, rows: Rows) -> float:
        """0 without any labelled row."""
        answers = self.answers(self.outputs(rows.inputs(), rows.gold())) if len(rows) else []
        return self.task.score(answers, rows.gold(), self.classes).get(self.task.main_metric, 0.0)

    def calibrate(self, outputs: Sequence[Any], gold: Sequence[Any]) -> None:
        """Give the model's decoder the settings that suit these validation rows."""
        rows, order = [row for row, label in enumerate(gold) if label is not None], self._order()
        if self.task.needs_calibration(gold):
            labels = [self.task.renumbered(gold[row], order) if order else gold[row] for row in rows]
            self.model.decoder.settings |= self.task.calibrate(
                self.model.decoder, [outputs[row] for row in rows], labels
            )

    def calibrate_on(self, inputs: Sequence[Any], gold: Sequence[Any]) -> None:
        if self.task.needs_calibration(gold):
            self.calibrate(self.outputs(inputs, gold), gold)

    def _order(self) -> list[int] | None:
        return class_order(self.classes, self.model.decoder.labels) if self.task.has_classes else None

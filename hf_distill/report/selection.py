"""Judging a budget's candidates on the validation rows, which the test rows then have no part in."""

from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from hf_distill.data.rows import Rows
from hf_distill.inference import TorchPredictor
from hf_distill.report.contenders import Contender, as_served, in_pytorch
from hf_distill.report.statistics import paired_differences

ROWS, CHARACTERS = 5000, 500_000
STANDARD_ERRORS_IN_AN_INTERVAL = 2 * 1.96


class Yardstick:
    """The teacher's answers on those rows. Without gold labels they stand in for them, and a score is agreement."""

    def __init__(self, teacher: TorchPredictor, classes: Sequence[str], validation: Rows, device: torch.device) -> None:
        self.task, self.classes, has_labels = teacher.task, classes, validation.labelled.any()
        self.rows = (validation[validation.labelled] if has_labels else validation).sample(ROWS, CHARACTERS)
        answers = self._answers(in_pytorch("teacher", teacher, classes, device), calibrate=True)
        if not has_labels:
            self.rows = self.rows.with_labels(list(map(self.task.as_gold, answers)))
        self.tallies = self.task.tally(answers, self.rows.gold(), classes)
        self.score = self._score(self.tallies)

    def measure(self, folder: Path) -> dict[str, float]:
        """The int8 file's score, and the points that it loses with their standard error."""
        answers = self._answers(as_served(folder, self.task, self.classes, 0), calibrate=False)
        tallies = self.task.tally(answers, self.rows.gold(), self.classes)
        typical = self.task.right_and_wrong(np.vstack([tallies, self.tallies]))
        changes = paired_differences(self.task.scores, tallies, self.tallies, typical)
        change = next(each for each in changes if each["metric"] == self.task.main_metric)
        spread = 100 * (change["high"] - change["low"]) / STANDARD_ERRORS_IN_AN_INTERVAL
        return {"score": self._score(tallies), "drop": -100 * change["difference"] + 0.0, "standard_error": spread}

    def _answers(self, model: Contender, calibrate: bool) -> list[Any]:
        with model.on_device():
            outputs = model.judge.outputs(self.rows.inputs(), self.rows.gold())
        if calibrate:  # an export has its thresholds already
            model.judge.calibrate(outputs, self.rows.gold())
        return model.judge.answers(outputs)

    def _score(self, tallies: Any) -> float:
        return self.task.scores(tallies, np.ones(len(tallies), int))[self.task.main_metric]


def luck_margin(standard_error: float, candidates: int) -> float:
    """How far the luckiest of so many equal candidates is expected to be ahead of its true score.

    The expected maximum of normal draws is by Blom (1958). Half of a drop's variance is the teacher's, which all share.
    """
    return standard_error / 2**0.5 * NormalDist().inv_cdf((candidates - 0.375) / (candidates + 0.25))

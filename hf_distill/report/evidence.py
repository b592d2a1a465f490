"""Every figure of the report, from the contenders' answers on the test rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.console import progress
from hf_distill.data.rows import Rows
from hf_distill.hardware import cpu_name
from hf_distill.inference import TorchPredictor
from hf_distill.report.contenders import NAMES, Contender
from hf_distill.report.perturb import PERTURBATIONS, perturbed
from hf_distill.report.statistics import calibration_error, matching, paired_differences, separation
from hf_distill.serving.decoders import DECODERS
from hf_distill.tasks.base import Task
from hf_distill.texts import Text, parts

COMPARISONS = (
    ("int8", "teacher"),
    ("student", "teacher"),
    ("student", "baseline"),
    ("teacher", "baseline"),
    ("int8", "student"),
)
ROWS_SAMPLED = 300
UNFAMILIAR_ROWS = 1000
MISTAKES_LISTED = 50
CHARACTERS_SHOWN = 400


@dataclass
class Answers:
    logits: NDArray[Any]
    classes: NDArray[Any]
    confidence: NDArray[Any]


class Evidence:
    """The int8 student is the model that ships, so the detailed sections are about it.

    With no gold labels, the teacher's answers stand in for them, and every score is then agreement.
    """

    def __init__(self, task: Task, contenders: Sequence[Contender], classes: Sequence[str], test: Rows) -> None:
        self.task, self.contenders, self.classes, self.test = task, contenders, classes, test
        self.texts = test.texts()
        self.answers = self._ask(self.texts, show_progress=True)
        self.has_labels = bool(test.labelled.any())
        self.measure = task.main_metric if self.has_labels else "agreement"
        self.scored = np.flatnonzero(test.labelled) if self.has_labels else np.arange(len(test))
        self.target = test.labels if self.has_labels else self.answers["teacher"].classes

    def gather(
        self, student: TorchPredictor, train: Rows | None, unfamiliar: Rows | None, metric: Any
    ) -> dict[str, Any]:
        timed = self.test.sample(ROWS_SAMPLED).texts()
        return {
            "measure": self.measure,
            "test_rows": len(self.test),
            "scored_rows": len(self.scored),
            "cpu": cpu_name(),
            "threads": torch.get_num_threads(),
            "models": [
                {
                    "key": each.key,
                    "name": NAMES[each.key],
                    "metrics": self._metrics(each.key, metric),
                    **each.costs(timed),
                }
                for each in progress("Timing", self.contenders)
            ],
            "differences": self._differences(),
            "classes": self._classes(),
            "confusion": self._confusion(),
            "mistakes": self._mistakes(),
            "robustness": self._robustness(),
            "out_of_distribution": None if unfamiliar is None else self._unfamiliar(unfamiliar),
            "training_rows": None if train is None else self._fit(train),
            "truncated": {"max_length": student.max_length, "share": student.truncated_share(timed)},
        }

    def _ask(self, texts: Sequence[Text], show_progress: bool = False) -> dict[str, Answers]:
        decoder, answers = DECODERS[self.task.name], {}
        for contender in self.contenders:
            logits = contender.score(texts, f"Scoring the {NAMES[contender.key].lower()}" if show_progress else "")
            answers[contender.key] = Answers(logits, decoder.decide(logits), decoder.probabilities(logits).max(-1))
        return answers

    def _metrics(self, key: str, metric: Any) -> dict[str, float]:
        answers, rows = self.answers[key], self.scored
        scores = self.task.metrics(answers.logits, self.test.labels, metric)
        scores["agreement"] = float(np.mean(answers.classes == self.answers["teacher"].classes))
        if self.has_labels:
            correct = answers.classes[rows] == self.target[rows]
            scores["calibration_error"] = calibration_error(answers.confidence[rows], correct)
        return scores

    def _differences(self) -> list[dict[str, Any]]:
        scorer, rows = self.task.scores if self.has_labels else matching("agreement"), self.scored
        return [
            {"model": model, "reference": reference, **difference}
            for model, reference in COMPARISONS
            if {model, reference} <= self.answers.keys() and (self.has_labels or model != "teacher")
            for difference in paired_differences(
                scorer, self.answers[model].classes[rows], self.answers[reference].classes[rows], self.target[rows]
            )
        ]

    def _classes(self) -> list[dict[str, Any]]:
        """For each class that has rows, the share of them that each model gets right."""
        target = self.target[self.scored]
        sizes = np.bincount(target)
        right = {key: np.bincount(target, each.classes[self.scored] == target) for key, each in self.answers.items()}
        return [
            {"name": self.classes[index], "rows": size, **{key: float(right[key][index] / size) for key in right}}
            for index, size in enumerate(sizes.tolist())
            if size
        ]

    def _confusion(self) -> list[dict[str, Any]]:
        cells = Counter(zip(self.target[self.scored].tolist(), self.answers["int8"].classes[self.scored].tolist()))
        return [
            {"target": self.classes[target], "predicted": self.classes[predicted], "rows": rows}
            for (target, predicted), rows in cells.most_common()
        ]

    def _mistakes(self) -> list[dict[str, Any]]:
        """Where the student is wrong and the teacher right, the most confident first."""
        teacher, student, rows = self.answers["teacher"], self.answers["int8"], self.scored
        rows = rows[(teacher.classes[rows] == self.target[rows]) & (student.classes[rows] != self.target[rows])]
        return [
            {
                "text": _shortened(self.texts[row]),
                "target": self.classes[self.target[row]],
                "predicted": self.classes[student.classes[row]],
                "confidence": float(student.confidence[row]),
            }
            for row in rows[np.argsort(-student.confidence[rows], kind="stable")][:MISTAKES_LISTED]
        ]

    def _robustness(self) -> list[dict[str, Any]]:
        """Each model's change in score, over the sampled rows that a perturbation alters."""
        sample = np.random.default_rng(0).permutation(self.scored)[:ROWS_SAMPLED]
        scorer, results = matching(self.measure), []
        for name in progress("Testing robustness", PERTURBATIONS):
            variants = dict(zip(sample.tolist(), perturbed([self.texts[row] for row in sample], name)))
            rows = [row for row, text in variants.items() if text != self.texts[row]]
            changes = {
                key: paired_differences(scorer, each.classes, self.answers[key].classes[rows], self.target[rows])[0]
                for key, each in (self._ask([variants[row] for row in rows]) if rows else {}).items()
            }
            results.append({"perturbation": name, "rows": len(rows), "changes": changes})
        return results

    def _unfamiliar(self, rows: Rows) -> dict[str, Any]:
        texts = rows.sample(UNFAMILIAR_ROWS).texts()
        models = {
            key: {
                "confidence_on_test": float(self.answers[key].confidence.mean()),
                "confidence": float(each.confidence.mean()),
                "auroc": separation(self.answers[key].confidence, each.confidence),
            }
            for key, each in self._ask(texts, show_progress=True).items()
        }
        return {"rows": len(texts), "models": models}

    def _fit(self, train: Rows) -> dict[str, Any]:
        """How the models do on the rows that they learnt from."""
        sample = train.sample(ROWS_SAMPLED)
        answers = self._ask(sample.texts())
        teacher, labelled = answers["teacher"].classes, sample.labelled
        return {
            "sampled": len(sample),
            "labelled": int(labelled.sum()),
            "teacher_accuracy": float(np.mean(teacher[labelled] == sample.labels[labelled]))
            if labelled.any()
            else None,
            "student_agreement": float(np.mean(answers["student"].classes == teacher)),
            "in_test": int(np.isin(self.test.keys, train.keys).sum()),
        }


def _shortened(text: Text) -> list[str]:

    return [part[:CHARACTERS_SHOWN] + "…" * (len(part) > CHARACTERS_SHOWN) for part in parts(text)]

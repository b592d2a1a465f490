"""Every figure of the report, from the contenders' answers on the test rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.console import progress
from hf_distill.data.rows import Rows
from hf_distill.hardware import cpu_name
from hf_distill.inference import TorchPredictor
from hf_distill.ngrams import NgramsForSequenceClassification
from hf_distill.report.contenders import ASSISTANT, Contender
from hf_distill.report.perturb import perturbed
from hf_distill.report.statistics import calibration_error, paired_differences, separation
from hf_distill.tasks.base import Task
from hf_distill.tasks.base.judging import NOTHING
from hf_distill.texts import Input, parts

COMPARISONS = (
    ("int8", "teacher"),
    ("student", "teacher"),
    ("student", "baseline"),
    ("teacher", "baseline"),
    ("int8", "student"),
    ("int8", "rival"),
    ("teacher", "rival"),
)
UNFAMILIAR_ROWS = 1000
MISTAKES_LISTED = 50
CHARACTERS_SHOWN = 400


@dataclass
class Answers:
    values: list[Any]
    confidence: NDArray[Any] | None


class Evidence:
    """The int8 student is the model that ships, so the detailed sections are about it.

    With no gold labels, the teacher's answers stand in for them, and every score is then agreement.
    """

    def __init__(self, task: Task, contenders: Sequence[Contender], classes: Sequence[str], test: Rows) -> None:
        self.task, self.contenders, self.classes, self.test = task, contenders, classes, test
        keys = [each.key for each in contenders]
        self.reference = "teacher" if "teacher" in keys else "student"
        self.steps = list(pairwise(key for key in keys if key in ("teacher", "student") or key.startswith(ASSISTANT)))
        self.inputs, self.gold = test.inputs(), test.gold()
        self.answers = self._ask(self.inputs, self.gold, show_progress=True)
        self.has_labels = bool(test.labelled.any())
        self.measure = task.main_metric if self.has_labels else "agreement"
        self.scored = np.flatnonzero(test.labelled) if self.has_labels else np.arange(len(test))
        self.target = self.gold if self.has_labels else list(map(task.as_gold, self.answers[self.reference].values))
        self.tallies = {
            key: self._tally([each.values[row] for row in self.scored], self.scored)
            for key, each in self.answers.items()
        }

    def gather(
        self, student: TorchPredictor, train: Rows | None, repeated_share: float, unfamiliar: Rows | None, metric: Any
    ) -> dict[str, Any]:
        timed = self.test.glimpse().inputs()
        return {
            "task": self.task.name,
            "student_is_ngrams": isinstance(student.model, NgramsForSequenceClassification),
            "cascade": self.steps if len(self.steps) > 1 else [],
            "measure": self.measure,
            "test_rows": len(self.test),
            "scored_rows": len(self.scored),
            "cpu": cpu_name(),
            "threads": torch.get_num_threads(),
            "models": [
                {
                    "key": each.key,
                    "name": each.name,
                    "metrics": self._metrics(each.key, metric),
                    **each.costs(timed),
                }
                for each in progress("Timing", self.contenders)
            ],
            "differences": [
                {"model": model, "reference": reference, **difference}
                for model, reference in dict.fromkeys([*COMPARISONS, *(step[::-1] for step in self.steps)])
                if {model, reference} <= self.answers.keys() and (self.has_labels or model != "teacher")
                for difference in self._differences(self.tallies[model], self.tallies[reference])
            ],
            **self._by_class(),
            "mistakes": self._mistakes(),
            "robustness": self._robustness(len(timed)),
            "out_of_distribution": None if unfamiliar is None else self._unfamiliar(unfamiliar),
            "training_rows": None if train is None else self._fit(train, student, repeated_share),
            "truncated": {
                "max_length": student.decoder.settings.get("max_length"),
                "share": student.truncated_share(timed),
            },
        }

    def _ask(
        self, inputs: Sequence[Input], gold: Sequence[Any], show_progress: bool = False, keys: Sequence[str] = ()
    ) -> dict[str, Answers]:
        answers = {}
        for each in (contender for contender in self.contenders if not keys or contender.key in keys):
            with each.on_device():
                outputs = each.judge.outputs(inputs, gold, f"Scoring the {each.name.lower()}" * show_progress)
            sure = self.task.confidence(each.judge.model.decoder, outputs) if self.task.has_confidence else None
            answers[each.key] = Answers(each.judge.answers(outputs), sure)
        return answers

    def _tally(self, values: Sequence[Any], rows: Any) -> NDArray[Any]:
        return self.task.tally(values, [self.target[row] for row in rows], self.classes)

    def _agreement(self, values: Sequence[Any], teacher: Sequence[Any]) -> float:
        """The main metric, with the teacher's answers for labels."""
        return self.task.score(values, list(map(self.task.as_gold, teacher)), self.classes)[self.task.main_metric]

    def _metrics(self, key: str, metric: Any) -> dict[str, float]:
        answers, rows = self.answers[key], self.scored
        scores = self.task.scores(self.tallies[key], np.ones(len(rows), int)) if self.has_labels else {}
        if metric is not None and self.has_labels:
            found = metric.compute(
                predictions=[answers.values[n] for n in rows], references=[self.gold[n] for n in rows]
            )
            scores |= {name: float(score) for name, score in found.items() if isinstance(score, Real)}
        scores["agreement"] = self._agreement(answers.values, self.answers[self.reference].values)
        if self.has_labels and answers.confidence is not None:
            scores["calibration_error"] = calibration_error(
                answers.confidence[rows], self.task.errors(self.tallies[key]) == 0
            )
        return scores

    def _differences(self, model: NDArray[Any], reference: NDArray[Any]) -> list[dict[str, Any]]:
        differences = paired_differences(
            self.task.scores, model, reference, self.task.right_and_wrong(np.vstack([model, reference]))
        )
        differences.sort(key=lambda each: each["metric"] != self.task.main_metric)
        return differences if self.has_labels else [differences[0] | {"metric": self.measure}]

    def _by_class(self) -> dict[str, Any]:
        """For each class that has rows, the share that each model gets right; and what the student answers instead."""
        cells = {
            key: Counter(
                cell for n in self.scored for cell in self.task.confusions(each.values[n], self.target[n], self.classes)
            )
            for key, each in self.answers.items()
        }
        sizes: Counter[str] = Counter()
        for (target, _), rows in cells["int8"].items():
            sizes[target] += rows
        order = {name: index for index, name in enumerate(self.classes)}
        return {
            "classes": [
                {
                    "name": name,
                    "rows": sizes[name],
                    **{key: each[name, name] / sizes[name] for key, each in cells.items()},
                }
                for name in sorted(
                    sizes.keys() - ({NOTHING} - order.keys()), key=lambda name: (order.get(name, 0), name)
                )
            ],
            "confusion": [
                {"target": cell[0], "predicted": cell[1], "rows": n} for cell, n in cells["int8"].most_common()
            ],
        }

    def _mistakes(self) -> list[dict[str, Any]]:
        """Where the student is further from the target than the teacher: the worst first, then the most confident."""
        student, decoder = self.answers["int8"], self.contenders[-1].in_report_order()
        gaps = self.task.errors(self.tallies["int8"])
        if self.reference == "teacher":
            gaps = gaps - self.task.errors(self.tallies["teacher"])
        sure = np.zeros(len(self.test)) if student.confidence is None else student.confidence
        worst = np.lexsort((-sure[self.scored], -gaps))[: min(MISTAKES_LISTED, np.count_nonzero(gaps > 0))]
        return [
            {
                "text": _shortened(self.task.quoted(self.inputs[row])),
                "row": row + 1,
                "target": _shortened(self.task.show(self.target[row], self.inputs[row], decoder))[0],
                "predicted": _shortened(self.task.show(student.values[row], self.inputs[row], decoder))[0],
                "confidence": None if student.confidence is None else float(sure[row]),
            }
            for row in self.scored[worst].tolist()
        ]

    def _robustness(self, count: int) -> list[dict[str, Any]]:
        """Each model's change in score, over the sampled rows that a perturbation alters."""
        sample, results = np.random.default_rng(0).permutation(self.scored)[:count].tolist(), []
        for name in progress("Testing robustness", self.task.edits) if self.task.edits else ():
            variants = dict(zip(sample, perturbed([self.inputs[row] for row in sample], name, self.task.edited)))
            rows = [row for row, text in variants.items() if text != self.inputs[row]]
            after = self._ask([variants[row] for row in rows], [self.gold[row] for row in rows]) if rows else {}
            before = {key: self._tally([self.answers[key].values[row] for row in rows], rows) for key in after}
            changes = {
                key: self._differences(self._tally(each.values, rows), before[key])[0] for key, each in after.items()
            }
            results.append({"perturbation": name, "rows": len(rows), "changes": changes})
        return results

    def _unfamiliar(self, rows: Rows) -> dict[str, Any]:
        sample, models = rows.sample(UNFAMILIAR_ROWS), {}
        for key, each in self._ask(sample.inputs(), sample.gold(), show_progress=True).items():
            familiar, other = np.asarray(self.answers[key].confidence), np.asarray(each.confidence)
            means = {"confidence_on_test": float(familiar.mean()), "confidence": float(other.mean())}
            models[key] = means | {"auroc": separation(familiar, other)}
        return {"rows": len(sample), "models": models}

    def _fit(self, train: Rows, student: TorchPredictor, repeated_share: float) -> dict[str, Any]:
        """How the models do on the rows that they learnt from."""
        sample = train.glimpse()
        inputs, gold = zip(*self.task.as_scored(list(sample), student.decoder, student.processor))
        answers = self._ask(inputs, gold, keys=("teacher", "student"))
        is_comparable = sample.labelled.any() or not self.task.main_metric_counts_tokens
        teacher = answers["teacher"].values if "teacher" in answers and is_comparable else None
        scores = (
            self.task.score(teacher, gold, self.classes)
            if teacher and self.task.are_as_hard(inputs, self.inputs)
            else {}
        )
        return {
            "sampled": len(inputs),
            "labelled": sum(label is not None for label in gold),
            "teacher_accuracy": scores.get(self.task.main_metric),
            "student_agreement": teacher and self._agreement(answers["student"].values, teacher),
            "in_test": round(repeated_share * len(self.test)),
        }


def _shortened(text: Any) -> list[str]:
    return [part[:CHARACTERS_SHOWN] + "…" * (len(part) > CHARACTERS_SHOWN) for part in parts(text)]

"""The rows by which an export chooses its thresholds, and how much of it can be in int8."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.data.rows import Rows
from hf_distill.data.table import Table
from hf_distill.deploy.verify import graph_outputs
from hf_distill.errors import DistillError, listed
from hf_distill.inference import TorchPredictor
from hf_distill.judging import Judge
from hf_distill.serving.decoders import Decoder
from hf_distill.serving.model import OnnxModel
from hf_distill.tasks.base import Task

MOST_POINTS_LOST = 0.5
MOST_PERCENT_OFF = 40
"""In int8, sound BERT, RoBERTa and MiniLM models are off by 6 to 18."""
ROWS_SCORED, CHARACTERS_SCORED = 2000, 400_000


@dataclass(frozen=True)
class Examples:
    """Inputs, and gold labels in the task's own form."""

    inputs: Sequence[Any]
    gold: Sequence[Any]

    @classmethod
    def sampled(cls, rows: Rows) -> Examples:
        sample = rows.sample(ROWS_SCORED, CHARACTERS_SCORED)
        return cls(sample.inputs(), sample.gold())


@dataclass
class Validation:
    task: Task
    decoder: Decoder
    examples: Examples

    def judge(self, graph: Path) -> Judge:
        """One row at a time, since a batch is quantized as a whole."""
        return Judge(self.task, OnnxModel(self.decoder, graph, torch.get_num_threads()), self.decoder.labels, 1)

    def outputs(self, graph: Path) -> list[Any]:
        return self.judge(graph).outputs(self.examples.inputs, self.examples.gold)

    def feeds(self, count: int) -> list[dict[str, Any]]:
        feeder = self.decoder.feeder.cutting
        return [
            feeder.feed([row]) for row in feeder.encode(self.decoder.flattened(self.examples.inputs[:count]))[:count]
        ]

    def points_lost(self, exact: Sequence[Any], graph: Path) -> float:
        return self.task.points_lost(self.decoder, exact, self.outputs(graph), self.examples.gold)

    def allows(self, points: float) -> bool:
        """On a small set, one row that changes sides is no reason to give up speed."""
        return round(points, 6) <= round(max(MOST_POINTS_LOST, 100 / len(self.examples.inputs)), 6)


class OutputCheck(Validation):
    """For a few inputs, on which a task's metric would be noise. A point is a percent of the outputs' size."""

    def outputs(self, graph: Path) -> list[Any]:
        return graph_outputs(graph, self.feeds(len(self.examples.inputs)), self.decoder.output_names)

    def points_lost(self, exact: Sequence[Any], graph: Path) -> float:
        expected, found = np.concatenate(exact), np.concatenate(self.outputs(graph))
        # A few single scores may all lie near zero, which says nothing of their scale.
        least = len(exact) ** 0.5 if len(expected) == len(exact) else 1e-9
        return 100 * float(np.linalg.norm(found - expected)) / max(float(np.linalg.norm(expected)), least)

    def allows(self, points: float) -> bool:
        return points <= MOST_PERCENT_OFF


def built_in_validation(source: TorchPredictor) -> Validation:
    """Too few inputs to measure a loss, but enough to show a model that int8 ruins."""
    inputs, kind = source.decoder.samples(), Validation if source.task.is_one_class_for_a_text else OutputCheck
    return kind(source.task, source.decoder, Examples(inputs, [None] * len(inputs)))


def read_validation(
    source: TorchPredictor, given: Sequence[Any] | Examples, labels: Sequence[Any] | None
) -> Validation | None:
    """A user's inputs and labels are read as the cells of a file would be."""
    task, decoder = source.task, source.decoder
    if isinstance(given, Examples):
        return Validation(task, decoder, given)
    labels = [None] * len(given) if labels is None else labels
    if isinstance(given, str) or len(labels) != len(given):
        raise DistillError("Give validation_texts as a list, and as many validation_labels or none.")
    if not len(given):
        return None

    def number(name: str) -> int:
        if name not in decoder.labels:
            raise DistillError(f"validation_labels holds {name!r}. Use the classes {listed(decoder.labels)}.")
        return decoder.labels.index(name)

    given, labels = list(given), list(labels)  # a pandas column would be read by its index
    chosen = np.random.default_rng(0).permutation(len(given))[:ROWS_SCORED].tolist()
    rows = [{"text": decoder.accept(given[row]), "label": labels[row]} for row in chosen]
    table = Table("validation_labels", ["text", "label"], iter(rows), {"label": decoder.labels})
    example = task.reader(table, task.columns(("text", "text_pair")), ["label"], number)
    read = [example(row, row["text"]) for row in rows]
    return Validation(task, decoder, Examples(*zip(*task.as_scored(read, decoder, source.processor))))

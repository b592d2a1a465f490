"""A model under comparison, in PyTorch or as served: its answers and what they cost."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.classes import class_names, class_order
from hf_distill.console import progress
from hf_distill.hardware import added_memory
from hf_distill.inference import TorchPredictor
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.timing import graph_megabytes, time_calls
from hf_distill.texts import Text

NAMES = {
    "teacher": "Teacher",
    "baseline": "Labels-only student",
    "student": "Distilled student",
    "int8": "int8 student",
}
BATCH_SIZE = 32
TIMED_TEXTS = 100
FEWEST_BULK_TEXTS, MOST_BULK_TEXTS = 8, 128
SECONDS_TIMED = 3


@dataclass
class Contender:
    key: str
    load: Callable[[], Predictor | TorchPredictor]
    """Makes a fresh copy on the CPU, to be measured."""
    score: Callable[[Sequence[Text], str], NDArray[Any]]
    """Logits in the report's order of classes. A description turns on a progress bar."""
    parameters: int
    size_mb: float

    def costs(self, texts: Sequence[Text]) -> dict[str, float]:
        with added_memory() as peak:
            predictor = self.load()
            predictor.logits(texts[:BATCH_SIZE], BATCH_SIZE)
        alone = time_calls(predictor.logits, texts, 1, TIMED_TEXTS, SECONDS_TIMED)
        # A large model on long texts would take minutes over the most.
        count = int(np.clip(SECONDS_TIMED / 2 * alone.texts_per_second, FEWEST_BULK_TEXTS, MOST_BULK_TEXTS))
        bulk = time_calls(partial(predictor.logits, batch_size=BATCH_SIZE), texts, count, 3, SECONDS_TIMED / 2)
        return {
            "parameters": self.parameters,
            "size_mb": self.size_mb,
            "peak_memory_mb": peak() / 1e6,
            "p50_ms": alone.p50_ms,
            "p95_ms": alone.p95_ms,
            "texts_per_second": bulk.texts_per_second,
        }


def in_pytorch(key: str, predictor: TorchPredictor, classes: Sequence[str], device: torch.device) -> Contender:
    model = predictor.model.float().cpu()
    order = class_order(classes, class_names(model)) or slice(None)

    def score(texts: Sequence[Text], description: str) -> NDArray[Any]:
        model.to(device)
        logits = predictor.logits(texts, BATCH_SIZE, description)[:, order]
        model.cpu()
        return logits

    def load() -> TorchPredictor:
        return TorchPredictor(copy.deepcopy(model), predictor.tokenizer, predictor.max_length)

    return Contender(key, load, score, model.num_parameters(), sum(each.nbytes for each in model.parameters()) / 1e6)


def as_served(folder: Path, classes: Sequence[str], parameters: int) -> Contender:
    load = partial(Predictor, folder, threads=torch.get_num_threads())
    predictor = load()
    order = class_order(classes, predictor.labels) or slice(None)

    def score(texts: Sequence[Text], description: str) -> NDArray[Any]:
        # One text at a time, as it is timed: dynamic quantization scales each batch as a whole.
        each = progress(description, texts) if description else texts
        return np.concatenate([predictor.logits([text]) for text in each])[:, order]

    return Contender("int8", load, score, parameters, graph_megabytes(predictor.path))

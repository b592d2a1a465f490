"""A model under comparison, in PyTorch or as served: its answers and what they cost."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.hardware import added_memory
from hf_distill.inference import TorchPredictor
from hf_distill.judging import Judge
from hf_distill.serving.decoders import Decoder
from hf_distill.serving.model import Model
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.timing import graph_megabytes, time_calls, writing_speed
from hf_distill.tasks.base import Task

NAMES = {
    "teacher": "Teacher",
    "rival": "n-grams on labels, int8",
    "baseline": "Labels-only student",
    "student": "Distilled student",
    "int8": "int8 student",
}
ASSISTANT = "assistant_"
"""With its number of layers, the key and the folder of a cascade's step."""
BATCH_SIZE = 32
FEWEST_CALLS, TIMED_WRITINGS = 100, 10
FEWEST_BULK_TEXTS, MOST_BULK_TEXTS = 8, 128
SECONDS_TIMED = 3


@dataclass
class Contender:
    key: str
    load: Callable[[], Model]
    """Makes a fresh copy on the CPU, to be measured."""
    judge: Judge
    on_device: Callable[[], AbstractContextManager[Any]]
    """While it is scored."""
    parameters: int
    size_mb: float
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = NAMES.get(self.key) or f"Assistant, {self.key.removeprefix(ASSISTANT)} layers"

    def in_report_order(self) -> Decoder:
        """Its decoder, with the classes as the judge's answers number them."""
        decoder = copy.copy(self.judge.model.decoder)
        decoder.labels = list(self.judge.classes)
        return decoder

    def costs(self, texts: Sequence[Any]) -> dict[str, float]:
        with added_memory() as peak:
            predictor = self.load()
            is_writing = predictor.decoder.generates
            predictor.timed(texts[: FEWEST_BULK_TEXTS if is_writing else BATCH_SIZE], BATCH_SIZE)
        calls = TIMED_WRITINGS if is_writing else max(FEWEST_CALLS, len(texts))
        alone = time_calls(predictor.timed, texts, 1, calls, math.inf if is_writing else SECONDS_TIMED)
        # A large model on long texts would take minutes over the most.
        count = int(np.clip(SECONDS_TIMED / 2 * alone.texts_per_second, FEWEST_BULK_TEXTS, MOST_BULK_TEXTS))
        bulk = time_calls(partial(predictor.timed, batch_size=BATCH_SIZE), texts, count, 3, SECONDS_TIMED / 2)
        speed = {}
        if is_writing:  # on the same texts
            speed = writing_speed(time_calls(partial(predictor.timed, new_tokens=1), texts, 1, calls), alone)
        return {
            "parameters": self.parameters,
            "size_mb": self.size_mb,
            "peak_memory_mb": peak() / 1e6,
            "p50_ms": alone.p50_ms,
            "p95_ms": alone.p95_ms,
            "texts_per_second": bulk.texts_per_second,
            **speed,
        }


def in_pytorch(key: str, predictor: TorchPredictor, classes: Sequence[str], device: torch.device) -> Contender:
    model = predictor.model.float().cpu()

    @contextmanager
    def on_device() -> Iterator[None]:
        model.to(device)
        yield
        model.cpu()

    def load() -> TorchPredictor:
        return TorchPredictor(predictor.task, copy.deepcopy(model), predictor.processor, predictor.decoder)

    parameters, size = (sum(map(measure, model.parameters())) for measure in (torch.numel, lambda each: each.nbytes))
    return Contender(
        key, load, Judge(predictor.task, predictor, classes, BATCH_SIZE), on_device, parameters, size / 1e6
    )


def as_served(folder: Path, task: Task, classes: Sequence[str], parameters: int, key: str = "int8") -> Contender:
    load = partial(Predictor, folder, threads=torch.get_num_threads())
    # One row at a time, as it is timed: dynamic quantization scales each batch as a whole.
    judge = Judge(task, predictor := load(), classes, batch_size=1)
    return Contender(key, load, judge, nullcontext, parameters, graph_megabytes(predictor.path))

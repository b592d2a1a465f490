"""Timing anything that takes a list of texts. Every latency that we report is measured here."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from hf_distill.serving.manifest import WEIGHTS_SUFFIX

WARM_UP_CALLS = 5


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p95_ms: float
    texts_per_second: float


def time_calls(run: Callable[[list[Any]], object], texts: Sequence[Any], batch_size: int, calls: int) -> Timing:
    """Time `calls` batches after a warm-up. The same arguments give any two models the same batches."""
    stream = cycle(np.random.default_rng(0).permutation(len(texts)).tolist())
    seconds = []
    for _ in range(WARM_UP_CALLS + calls):
        batch = [texts[index] for index in islice(stream, batch_size)]
        start = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - start)
    timed = seconds[WARM_UP_CALLS:]
    p50, p95 = np.percentile(timed, [50, 95]) * 1000
    return Timing(float(p50), float(p95), batch_size * calls / sum(timed))


def graph_megabytes(path: Path) -> float:
    """The size of an ONNX file together with any weights beside it."""
    return sum(file.stat().st_size for file in (path, Path(f"{path}{WEIGHTS_SUFFIX}")) if file.exists()) / 1e6

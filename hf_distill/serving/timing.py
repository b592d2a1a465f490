"""Timing anything that takes a list of texts. Every latency that we report is measured here."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from hf_distill.serving.manifest import WEIGHTS_SUFFIX

WARM_UP_CALLS = 5
ENOUGH_CALLS = 20
TIMED_TOKENS = 16
"""What a model that generates writes in one timed call."""


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p95_ms: float
    p99_ms: float
    texts_per_second: float


def time_calls(
    run: Callable[[list[Any]], object], texts: Sequence[Any], batch_size: int, calls: int, seconds: float = math.inf
) -> Timing:
    """Time `calls` batches after a warm-up. The same arguments give any two models the same batches.

    A slow model stops once it has used `seconds` and made `ENOUGH_CALLS`, or a fifth of fewer calls.
    """
    order = np.random.default_rng(0).permutation(len(texts)).tolist()

    def durations(most: int, limit: float) -> list[float]:
        stream, taken = cycle(order), list[float]()
        end = time.perf_counter() + limit
        while len(taken) < most and (time.perf_counter() < end or len(taken) < min(most / 5, ENOUGH_CALLS)):
            batch = [texts[index] for index in islice(stream, batch_size)]
            start = time.perf_counter()
            run(batch)
            taken.append(time.perf_counter() - start)
        return taken

    durations(WARM_UP_CALLS, seconds / 5)
    timed = durations(calls, seconds)
    p50, p95, p99 = (np.percentile(timed, [50, 95, 99]) * 1000).tolist()
    return Timing(p50, p95, p99, batch_size * len(timed) / sum(timed))


def writing_speed(first_token: Timing, whole: Timing, batch_size: int = 1) -> dict[str, float]:
    """From the timings of one new token and of `TIMED_TOKENS`. The rate is that of the tokens after the first."""
    later_ms = max(whole.p50_ms - first_token.p50_ms, whole.p50_ms / TIMED_TOKENS)
    return {
        "first_token_ms": first_token.p50_ms,
        "tokens_per_second": batch_size * 1000 * (TIMED_TOKENS - 1) / later_ms,
    }


def graph_megabytes(path: Path) -> float:
    """The size of an ONNX file together with any weights beside it."""
    return sum(file.stat().st_size for file in (path, Path(f"{path}{WEIGHTS_SUFFIX}")) if file.exists()) / 1e6

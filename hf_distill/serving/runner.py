"""Running batches on ONNX Runtime: a few with all threads on each, or many side by side."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_distill.serving.providers import CPU, open_session

TOKENS_ON_A_CPU, TOKENS_ON_A_GPU = 512, 16384
"""In one batch. A CPU is at its best while the activations stay in its caches."""
TOKENS_FOR_EACH_WORKER = 1024
"""With less work than this, some workers would stand idle while the others finish."""


class Runner:
    def __init__(self, path: Path, provider: str, threads: int | None) -> None:
        self.path = path
        self.session = open_session(path, provider, threads)
        self.workers = (threads or _cores()) if provider == CPU else 1
        self.tokens_in_a_batch = TOKENS_ON_A_CPU if provider == CPU else TOKENS_ON_A_GPU

    def run(self, batches: Sequence[Any], feed: Callable[[Any], Mapping[str, Any]], tokens: int) -> list[Any]:
        """The logits of each batch. `tokens` is the size of them all."""
        if self.workers == 1 or len(batches) < self.workers or tokens < TOKENS_FOR_EACH_WORKER * self.workers:
            return [self.session.run(["logits"], feed(batch))[0] for batch in batches]
        session = self._single_threaded
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(lambda batch: session.run(["logits"], feed(batch))[0], batches))

    @cached_property
    def _single_threaded(self) -> Any:
        """Threads that each run a batch of their own never wait for each other. They share this copy of the weights."""
        return open_session(self.path, CPU, threads=1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

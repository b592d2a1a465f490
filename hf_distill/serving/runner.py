"""Running batches on ONNX Runtime: a few with all threads on each, or many side by side."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.serving.providers import CPU, open_session

TOKENS_ON_A_CPU, TOKENS_ON_A_GPU = 512, 16384
"""In one batch. A CPU is at its best while the activations stay in its caches."""
TOKENS_FOR_EACH_WORKER = 1024
"""With less work than this, some workers would stand idle while the others finish."""
LONGEST_SIDE_BY_SIDE = 2048
"""A row's attention grows with the square of its tokens, and takes gigabytes on each core past this many."""


class Runner:
    def __init__(self, path: Path, provider: str, threads: int | None, run_batch: Callable[[Any, Any], Any]) -> None:
        """`run_batch` takes a session and a feed."""
        self.path, self._loaded = path.absolute(), _identity(path)
        self.session = open_session(path, provider, threads)
        self.run_batch = run_batch
        self.workers = (threads or _cores()) if provider == CPU else 1
        self.tokens_in_a_batch = TOKENS_ON_A_CPU if provider == CPU else TOKENS_ON_A_GPU

    def run(self, batches: Sequence[Any], feed: Callable[[Any], Mapping[str, Any]], sizes: Sequence[int]) -> list[Any]:
        """The outputs of each batch. The longest come first, and each holds positions in `sizes`."""
        if len(batches) == 1:
            return [self.run_batch(self.session, feed(batches[0]))]

        def on(session: Any) -> Callable[[Any], Any]:
            return lambda batch: self.run_batch(session, feed(batch))

        long = sum(sizes[batch[0]] > LONGEST_SIDE_BY_SIDE for batch in batches)
        first, rest = list(map(on(self.session), batches[:long])), batches[long:]
        tokens = sum(size for size in sizes if size <= LONGEST_SIDE_BY_SIDE)
        in_bulk = 1 < self.workers <= min(len(rest), tokens // TOKENS_FOR_EACH_WORKER)
        if in_bulk and self._single_threaded is not None:
            # A pool refuses work once the main thread has ended, though a server's threads may go on.
            with suppress(RuntimeError), ThreadPoolExecutor(self.workers) as pool:
                return first + list(pool.map(on(self._single_threaded), rest))
        return first + list(map(on(self.session), rest))

    @cached_property
    def _single_threaded(self) -> Any:
        """Threads that each run a batch of their own never wait for each other. They share this copy of the weights.

        None if the file is no longer the one that was loaded.
        """
        with suppress(OSError, DistillError):
            session = open_session(self.path, CPU, threads=1)
            return session if _identity(self.path) == self._loaded else None
        return None


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

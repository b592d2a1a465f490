"""A decoder joined to whatever runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.serving.batching import length_batches, parted
from hf_distill.serving.decoders.base import Array, Decoder, Run
from hf_distill.serving.providers import CPU
from hf_distill.serving.runner import Runner
from hf_distill.serving.sequences import Sampling
from hf_distill.serving.timing import TIMED_TOKENS

type Feed = Callable[[Any], Mapping[str, Array]]


class Model(ABC):
    decoder: Decoder
    tokens_in_a_batch: int

    def outputs(self, inputs: Sequence[Any], batch_size: int = 32) -> Any:
        """The raw output for each input, in order. Up to `batch_size` rows of similar length share a batch."""
        return self.decoder.outputs(inputs, self._in_batches(batch_size))

    def write(self, inputs: Sequence[Any], sampling: Sampling, batch_size: int = 32) -> Any:
        """What a model that generates goes on with, from each input."""
        decoder: Any = self.decoder
        return decoder.write(inputs, sampling, self._in_batches(batch_size))

    def timed(self, inputs: Sequence[Any], batch_size: int = 32, new_tokens: int = TIMED_TOKENS) -> Any:
        """The work that its latency stands for: from the inputs to their answers."""
        if self.decoder.generates:
            return self.write(inputs, Sampling(new_tokens, never_stops=True), batch_size)
        return self.decoder.answers(inputs, self.outputs(inputs, batch_size), "best")

    def _in_batches(self, batch_size: int) -> Run:
        if batch_size < 1:
            raise DistillError(f"batch_size is {batch_size}. Use 1 or more.")
        return partial(self._run_rows, batch_size=batch_size)

    def _run_rows(self, rows: Sequence[Any], batch_size: int) -> list[Array]:
        feeder = self.decoder.feeder
        sizes = list(map(feeder.size, rows))
        if len(rows) == 1:  # planning its batch would take a tenth of a small model's time
            return list(self.decoder.by_row(self.run([rows], feeder.feed, sizes)[0], rows))
        pads = not self.decoder.settings.get("minds_padding")
        batches = length_batches(sizes, batch_size, self.tokens_in_a_batch, pads)
        if (end := self.decoder.settings.get("pooled_token_id")) is not None:
            batches = [part for batch in batches for part in parted(batch, lambda index: rows[index].ids.count(end))]
        results: list[Any] = [None] * len(rows)
        ran = self.run(batches, lambda batch: feeder.feed([rows[index] for index in batch]), sizes)
        for batch, outputs in zip(batches, ran):
            for index, result in zip(batch, self.decoder.by_row(outputs, [rows[index] for index in batch])):
                results[index] = result
        return results

    @abstractmethod
    def run(self, batches: Sequence[Any], feed: Feed, sizes: Sequence[int]) -> list[Sequence[Array]]:
        """For each batch, the decoder's outputs. A batch holds positions in `sizes`, the rows' counts of tokens."""


class OnnxModel(Model):
    def __init__(self, decoder: Decoder, path: Path, threads: int | None, provider: str = CPU) -> None:
        self.decoder, self.path = decoder, path
        self.runner = Runner(path, provider, threads, decoder.on_session)
        self.session, self.tokens_in_a_batch = self.runner.session, self.runner.tokens_in_a_batch

    def run(self, batches: Sequence[Any], feed: Feed, sizes: Sequence[int]) -> list[Sequence[Array]]:
        return self.runner.run(batches, feed, sizes)

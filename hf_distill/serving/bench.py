"""Timing an exported model over batch sizes, lengths and threads."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from hf_distill.errors import DistillError
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS
from hf_distill.serving.timing import graph_megabytes, time_calls
from hf_distill.serving.tokenizing import Encoder
from hf_distill.texts import Text, parts

HEADINGS = ["Model", "Size (MB)", "Threads", "Tokens", "Batch", "p50 (ms)", "p95 (ms)", "p99 (ms)", "Texts/s"]
DEFAULT_LENGTHS = (16, 128)
TEXTS_RESIZED = 200
LONGEST_TOKEN = 20
SECONDS_FOR_EACH_ROW = 3


def bench_rows(
    model: str,
    texts: Sequence[Text] | None,
    files: Sequence[str],
    threads: Sequence[int | None],
    lengths: Sequence[int] | None,
    batch_sizes: Sequence[int],
    calls: int,
    provider: str,
) -> Iterator[list[str]]:
    """One row under `HEADINGS` for each combination. The user's texts keep their own lengths unless some are given."""
    for file, count in product(files, threads):
        predictor = Predictor.from_pretrained(model, quantized=file == "int8", threads=count, provider=provider)
        limit = predictor.settings["max_length"]
        if lengths and max(lengths) > limit:
            raise DistillError(f"The model reads at most {limit} tokens, not {max(lengths)}. Lower --lengths.")
        samples = texts or (SAMPLE_PAIRS if predictor.settings["pairs"] else SAMPLE_TEXTS)
        chosen = lengths or ([] if texts else sorted({min(length, limit) for length in DEFAULT_LENGTHS}))
        inputs = [[resized(text, n, predictor.encode) for text in samples[:TEXTS_RESIZED]] for n in chosen] or [
            list(samples)
        ]
        for batch, size in product(inputs, batch_sizes):
            timing = time_calls(partial(predictor, batch_size=size), batch, size, calls, SECONDS_FOR_EACH_ROW)
            tokens = sum(map(len, predictor.encode(batch))) / len(batch)
            setting = [file, f"{graph_megabytes(predictor.path):.1f}", str(count or "all"), f"{tokens:.0f}", str(size)]
            latencies = [f"{value:.2f}" for value in (timing.p50_ms, timing.p95_ms, timing.p99_ms)]
            yield [*setting, *latencies, f"{timing.texts_per_second:.0f}"]


def resized(text: Text, tokens: int, encode: Encoder) -> Text:
    """The text repeated or cut to so many tokens, special ones included. The two texts of a pair grow alike."""
    repeated = [f"{part} " * (tokens * LONGEST_TOKEN // (len(part) + 1) + 1) for part in parts(text)]

    def cut(characters: int) -> Text:
        first, *second = (part[:characters] for part in repeated)
        return (first, second[0]) if second else first

    return cut(bisect_left(range(len(repeated[0])), tokens, key=lambda characters: len(encode([cut(characters)])[0])))

"""Timing an exported model over batch sizes, lengths and threads."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.results import COSTS
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.timing import graph_megabytes, time_calls, writing_speed
from hf_distill.texts import Text, parts

HEADINGS = ["Model", "Size (MB)", "Threads", "Tokens", "Batch", "p50 (ms)", "p95 (ms)", "p99 (ms)", "Texts/s"]
DEFAULT_LENGTHS = (16, 128)
TEXTS_RESIZED = 200
LONGEST_TOKEN = 20
SECONDS_FOR_EACH_ROW = 3


def bench_rows(
    model: str,
    read: Callable[[str], Sequence[Any] | None],
    files: Sequence[str],
    threads: Sequence[int | None],
    lengths: Sequence[int] | None,
    batch_sizes: Sequence[int],
    calls: int,
    provider: str,
) -> Iterator[dict[str, str]]:
    """The figures of each combination, by their headings.

    `read` gives the user's inputs of a kind, if there are any. They keep their own lengths unless some are given.
    """
    for file, count in product(files, threads):
        predictor = Predictor.from_pretrained(model, quantized=file == "int8", threads=count, provider=provider)
        for batch, size in product(_inputs(predictor, read(predictor.decoder.reads), lengths), batch_sizes):
            run = partial(predictor.timed if predictor.decoder.generates else predictor, batch_size=size)
            timing = time_calls(run, batch, size, calls, SECONDS_FOR_EACH_ROW)
            tokens = _mean_tokens(predictor, batch[:TEXTS_RESIZED])
            setting = [file, f"{graph_megabytes(predictor.path):.1f}", str(count or "all"), tokens, str(size)]
            latencies = [f"{value:.2f}" for value in (timing.p50_ms, timing.p95_ms, timing.p99_ms)]
            row = dict(zip(HEADINGS, [*setting, *latencies, f"{timing.texts_per_second:.0f}"]))
            if predictor.decoder.generates:
                first = time_calls(partial(run, new_tokens=1), batch, size, calls, SECONDS_FOR_EACH_ROW / 3)
                row |= {COSTS[key][0]: f"{each:.1f}" for key, each in writing_speed(first, timing, size).items()}
            yield row


def _inputs(predictor: Predictor, texts: Sequence[Any] | None, lengths: Sequence[int] | None) -> list[list[Any]]:
    samples: list[Any] = list(texts or predictor.decoder.samples())
    limit = predictor.settings.get("max_length", 0)
    if lengths and not (limit and all(len(parts(text)) <= 2 for text in samples)):
        raise DistillError("--lengths resizes texts and pairs, and these inputs are neither. Leave it out.")
    if lengths and max(lengths) > limit:
        raise DistillError(f"The model reads at most {limit} tokens, not {max(lengths)}. Lower --lengths.")
    chosen = lengths or ([] if texts or not limit else sorted({min(length, limit) for length in DEFAULT_LENGTHS}))
    encode = predictor.decoder.feeder.encode
    return [[resized(text, tokens, encode) for text in samples[:TEXTS_RESIZED]] for tokens in chosen] or [samples]


def _mean_tokens(predictor: Predictor, inputs: Sequence[Any]) -> str:
    if "max_length" not in predictor.settings:
        return "-"
    rows = predictor.decoder.feeder.encode(predictor.decoder.flattened(inputs))
    return f"{sum(map(len, rows)) / len(inputs):.0f}"


def resized(text: Text, tokens: int, encode: Callable[[Sequence[Text]], list[Any]]) -> Text:
    """The text repeated or cut to so many tokens, special ones included. The two texts of a pair grow alike."""
    repeated = [f"{part} " * (tokens * LONGEST_TOKEN // (len(part) + 1) + 1) for part in parts(text)]

    def cut(characters: int) -> Text:
        first, *second = (part[:characters] for part in repeated)
        return (first, second[0]) if second else first

    return cut(bisect_left(range(len(repeated[0])), tokens, key=lambda characters: len(encode([cut(characters)])[0])))

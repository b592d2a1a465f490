"""Timing an exported model over batch sizes, lengths and threads."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from tokenizers import Tokenizer

from hf_distill.errors import DistillError
from hf_distill.serving.predictor import Predictor, Text
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS
from hf_distill.serving.timing import graph_megabytes, time_calls

HEADINGS = ["Model", "Size (MB)", "Threads", "Tokens", "Batch", "p50 (ms)", "p95 (ms)", "p99 (ms)", "Texts/s"]
DEFAULT_LENGTHS = (16, 128)
TEXTS_RESIZED = 200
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
    if texts is not None and not texts:
        raise DistillError("The file has no texts to time. Add some, or leave out --data to use built-in ones.")
    for file, count in product(files, threads):
        predictor = Predictor.from_pretrained(model, quantized=file == "int8", threads=count, provider=provider)
        limit = predictor.settings["max_length"]
        if lengths and max(lengths) > limit:
            raise DistillError(f"The model reads at most {limit} tokens, not {max(lengths)}. Lower --lengths.")
        samples = texts or (SAMPLE_PAIRS if predictor.settings["pairs"] else SAMPLE_TEXTS)
        chosen = lengths or ([] if texts else sorted({min(length, limit) for length in DEFAULT_LENGTHS}))
        inputs = [[resized(text, n, predictor.tokenizer) for text in samples[:TEXTS_RESIZED]] for n in chosen] or [
            list(samples)
        ]
        for batch, size in product(inputs, batch_sizes):
            timing = time_calls(partial(predictor, batch_size=size), batch, size, calls, SECONDS_FOR_EACH_ROW)
            tokens = sum(map(len, predictor.tokenizer.encode_batch_fast(batch))) / len(batch)
            setting = [file, f"{graph_megabytes(predictor.path):.1f}", str(count or "all"), f"{tokens:.0f}", str(size)]
            latencies = [f"{value:.2f}" for value in (timing.p50_ms, timing.p95_ms, timing.p99_ms)]
            yield [*setting, *latencies, f"{timing.texts_per_second:.0f}"]


def resized(text: Text, tokens: int, tokenizer: Tokenizer) -> Text:
    """The text repeated or cut to so many tokens, special ones included. The two texts of a pair share them."""
    room = max(2, tokens - tokenizer.num_special_tokens_to_add(not isinstance(text, str)))
    if isinstance(text, str):
        return _with_tokens(text, room, tokenizer)
    return _with_tokens(text[0], room // 2, tokenizer), _with_tokens(text[1], room - room // 2, tokenizer)


def _with_tokens(text: str, count: int, tokenizer: Tokenizer) -> str:
    repeated = " ".join([text] * (count // max(1, len(tokenizer.encode(text, add_special_tokens=False))) + 2))
    offsets = tokenizer.encode(repeated, add_special_tokens=False).offsets[:count]
    return repeated[: offsets[-1][1]] if offsets else text

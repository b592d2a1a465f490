"""Timing both files of an exported model."""

from collections.abc import Sequence
from functools import partial

from hf_distill.errors import DistillError
from hf_distill.serving.predictor import Predictor, Text
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS
from hf_distill.serving.timing import graph_megabytes, time_calls


def bench_rows(
    model: str, texts: Sequence[Text] | None, batch_sizes: Sequence[int], calls: int, threads: int | None
) -> list[list[str]]:
    """A heading row, then a row for each file and batch size."""
    if texts is not None and not texts:
        raise DistillError("The file has no rows to time. Add some, or leave out --data to use built-in texts.")
    rows = [["Model", "Size (MB)", "Batch", "p50 (ms)", "p95 (ms)", "Texts/s"]]
    for name, quantized in (("fp32", False), ("int8", True)):
        predictor = Predictor.from_pretrained(model, quantized, threads=threads)
        samples = SAMPLE_PAIRS if predictor.settings["pairs"] else SAMPLE_TEXTS
        for size in batch_sizes:
            timing = time_calls(partial(predictor, batch_size=size), texts or samples, size, calls)
            figures = [f"{timing.p50_ms:.2f}", f"{timing.p95_ms:.2f}", f"{timing.texts_per_second:.0f}"]
            rows.append([name, f"{graph_megabytes(predictor.path):.1f}", str(size), *figures])
    return rows

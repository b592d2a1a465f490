"""Answering a stream of rows, in constant memory and without torch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

from hf_distill.data.inputs import Columns
from hf_distill.data.table import Row
from hf_distill.serving.predictor import Predictor


def answer_columns(columns: Sequence[str], names: list[str]) -> list[str]:
    """The names of the added columns, none of which a row has already."""
    while set(names) & set(columns):
        names = [f"new_{name}" for name in names]
    return names


def predict_rows(
    predictor: Predictor,
    rows: Iterable[Row],
    columns: Columns,
    added: Sequence[str],
    rows_at_a_time: int | None = None,
    **options: Any,
) -> Iterator[Row]:
    """Each row with its answers added, in order. A row without text gets empty ones."""
    for chunk in batched(rows, rows_at_a_time or predictor.decoder.inputs_at_a_time):
        texts = [columns.read(row) for row in chunk]
        answers = iter(predictor([text for text in texts if any(text)], **options))
        for row, text in zip(chunk, texts):
            cells = predictor.decoder.cells(next(answers)) if any(text) else []
            yield {**row, **dict.fromkeys(added), **dict(zip(added, cells))}

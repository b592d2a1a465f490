"""Classifying a stream of rows, in constant memory and without torch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from hf_distill.data.columns import Columns
from hf_distill.data.table import Row
from hf_distill.serving.predictor import Predictor

ROWS_AT_A_TIME = 2048


def answer_columns(columns: Sequence[str], top_k: int) -> list[str]:
    """The names of the added columns: a label and a score for each rank, none of which a row has already."""
    ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    names = [name + rank for rank in ranks for name in ("prediction", "score")]
    while set(names) & set(columns):
        names = [f"new_{name}" for name in names]
    return names


def predict_rows(
    predictor: Predictor,
    rows: Iterable[Row],
    columns: Columns,
    added: Sequence[str],
    batch_size: int,
    rows_at_a_time: int = ROWS_AT_A_TIME,
) -> Iterator[Row]:
    """Each row with its answers added, in order. A row without text gets empty ones."""
    stream = iter(rows)
    while chunk := list(islice(stream, rows_at_a_time)):
        texts = [columns.text(row) for row in chunk]
        answers = iter(predictor([text for text in texts if any(text)], len(added) // 2, batch_size))
        for row, text in zip(chunk, texts):
            ranked = [each[key] for each in next(answers) for key in ("label", "score")] if any(text) else []
            yield {**row, **dict.fromkeys(added), **dict(zip(added, ranked))}

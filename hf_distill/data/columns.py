"""Choosing the columns that hold the texts and the labels."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hf_distill.data.table import LABEL_NAMES, TEXT_NAMES, Row, Table
from hf_distill.errors import DistillError, listed
from hf_distill.limits import check_text
from hf_distill.texts import Text

PAIR_NAMES = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
IDENTIFIER = re.compile(r"(.*[\W_])?(id|idx|index|uuid)|column \d+|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
NUMBER_OR_DATE = re.compile(r"[-+\d\s.,:/T]*")


@dataclass(frozen=True)
class Columns:
    texts: tuple[str, ...]
    label: str | None = None

    def text(self, row: Row) -> Text:
        first, *second = (_as_string(row.get(column)) for column in self.texts)
        return (first, second[0]) if second else first

    def __str__(self) -> str:
        labels = f"labels from {self.label!r}" if self.label else "no labels"
        return f"texts from {' and '.join(map(repr, self.texts))}, {labels}"


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def is_header_again(row: Row) -> bool:
    """As where two exports were joined into one file."""
    return len(row) > 1 and all(isinstance(cell, str) and cell.strip() == column for column, cell in row.items())


def find_texts(table: Table, text: str | None, pair: str | None, label: str | None = None) -> tuple[str, ...]:
    """The column of texts, or the two columns of pairs."""
    second = (named_column(table, pair, "text_pair_column"),) if pair else ()
    if text:
        return (named_column(table, text, "text_column"), *second)
    known = {_plain(column): column for column in table.columns if column not in (label, *second)}
    if not second and (pairs := [names for names in PAIR_NAMES if known.keys() >= set(names)]):
        return tuple(known[name] for name in pairs[0])
    candidates = [known[name] for name in TEXT_NAMES if name in known]
    if not candidates:
        rows = table.peek()
        others = [column for name, column in known.items() if name not in LABEL_NAMES]
        candidates = [column for column in _informative(others) if _holds_words(rows, column)]
        if len(candidates) > 1:
            candidates = [column for column in candidates if not _repeats(rows, column)]
    if len(candidates) != 1:
        raise DistillError(
            f"Cannot tell which column of {table.name} holds the texts: it has {listed(table.columns)}. "
            "Name it with --text_column, and the second text of a pair with --text_pair_column."
        )
    return (candidates[0], *second)


def find_label(tables: Sequence[Table], texts: Sequence[str], label: str | None) -> str | None:
    """The column of labels in the first table that has one. Texts to learn from may come without, and tests with."""
    if label:
        return named_column(
            next((each for each in tables if matching_column(each, label)), tables[0]), label, "label_column"
        )
    for table in tables:
        if others := _informative(column for column in table.columns if _plain(column) not in map(_plain, texts)):
            return _choose_label(table, others)
    return None


def _choose_label(table: Table, others: Sequence[str]) -> str:
    rows = table.peek()
    candidates = (
        [column for column in others if _plain(column) == "label"]
        or [column for column in others if _plain(column) in LABEL_NAMES or column in table.class_names]
        or [column for column in others if _repeats(rows, column)]
    )
    if len(candidates) != 1:
        raise DistillError(
            f"Cannot tell which column of {table.name} holds the labels: it could be {listed(candidates or others)}. "
            "Name it with --label_column, or pass --label_column none to use no labels."
        )
    if any(str(row.get(candidates[0])).strip() == candidates[0] for row in rows if not is_header_again(row)):
        raise DistillError(
            f"{table.name} seems to have no header: {candidates[0]!r} heads the labels and is one of "
            "them too. Start the file with one row of column names, or confirm the column with --label_column."
        )
    return candidates[0]


def matching_column(table: Table, name: str) -> str | None:
    """The column of this name. Case, spaces and punctuation are ignored where that leaves one match."""
    matches = [column for column in table.columns if name and _plain(column) == _plain(name)]
    return name if name in table.columns else matches[0] if len(matches) == 1 else None


def named_column(table: Table, name: str, setting: str) -> str:
    if (column := matching_column(table, name)) is None:
        raise DistillError(f"{table.name} has no column {name!r}. Set --{setting} to one of {listed(table.columns)}.")
    return column


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _informative(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if not IDENTIFIER.fullmatch(column)]


def _holds_words(rows: Sequence[Row], column: str) -> bool:
    return any(isinstance(value := row.get(column), str) and not NUMBER_OR_DATE.fullmatch(value) for row in rows)


def _repeats(rows: Sequence[Row], column: str) -> bool:
    values = [str(value) for row in rows if not is_blank(value := row.get(column))]
    return bool(values) and len(set(values)) <= len(values) / 2


def _as_string(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise DistillError(
            f"A text is a {type(value).__name__}: {repr(value)[:60]}. Set --text_column to a column of text."
        )
    return "" if is_blank(value) else check_text(str(value)).strip()

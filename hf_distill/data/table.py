"""A header and a stream of rows, which is what every reader returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.limits import LINE_CHARACTERS

Row = Mapping[str, Any]

TEXT_NAMES = ("text", "sentence")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "sentiment", "topic", "标签", "类别")
ROWS_INSPECTED = 200
ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    sheet: str | None = None


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For each `ClassLabel` column, the names that its integers stand for."""

    def peek(self) -> list[Row]:
        """The first rows, which stay in the stream."""
        first = list(islice(self.rows, ROWS_INSPECTED))
        self.rows = chain(first, self.rows)
        return first


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, LINE_CHARACTERS), ""), 1):
                if len(line) == LINE_CHARACTERS:
                    raise DistillError(
                        f"{path.name}, line {number}: longer than the limit of {LINE_CHARACTERS:,} characters. "
                        "Put each row on a line of its own."
                    )
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DistillError(
            f"{path.name} does not decode as {encoding} ({error}). "
            "Save it as UTF-8, or name its encoding, such as --encoding gb18030."
        ) from error


def find_header(name: str, rows: Sequence[Sequence[str]]) -> tuple[int, list[str]]:
    """Which of a table's first rows is its header, and the names of the columns. Titles may stand above it."""
    filled = [{cell.strip().casefold() for cell in row} - {""} for row in rows]
    used = [index for index, cells in enumerate(filled) if cells]
    if not used:
        raise DistillError(f"{name} has no header. Start it with a row of column names, such as text,label.")
    wide = next((index for index in used if len(filled[index]) > 1), len(rows))
    narrow = [index for index in used if index < wide]
    candidates = [index for index in used if filled[index] & {*TEXT_NAMES} and filled[index] & {*LABEL_NAMES}]
    candidates += [index for index in narrow if filled[index] & {*TEXT_NAMES}]
    # Rows of one cell are titles if a spreadsheet padded them, or if a known name follows. Otherwise the first of
    # them heads a table of one column, and the wide row is a text with a comma in it.
    if wide < len(rows):
        padded = all(len(rows[index]) == len(rows[wide]) and rows[index][0] for index in narrow)
        candidates += [wide] if padded or filled[wide] & {*TEXT_NAMES, *LABEL_NAMES} else []
    index = [*candidates, used[0]][0]
    columns = [cell.strip() or f"column {position}" for position, cell in enumerate(rows[index], 1)]
    if len(set(columns)) < len(columns):
        repeated = next(column for column in columns if columns.count(column) > 1)
        raise DistillError(f"{name} has two columns named {repeated!r}. Rename one of them.")
    return index, columns

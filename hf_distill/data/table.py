"""A header and a stream of rows, which is what every reader returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.limits import LINE_CHARACTERS

type Row = Mapping[str, Any]

TEXT_NAMES = ("text", "sentence")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "sentiment", "topic", "标签", "类别")
ROWS_INSPECTED = 200
ROWS_ABOVE_HEADER = 20
TITLES = 2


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
    """For each column of a `ClassLabel` or a list of them, the names that its integers stand for."""
    above_header: int = 0
    folder: Path = Path()
    """What the paths in its cells start from."""

    def peek(self) -> list[Row]:
        """The first rows, which stay in the stream."""
        first = list(islice(self.rows, ROWS_INSPECTED))
        self.rows = chain(first, self.rows)
        return first


def read_lines(source: Path | int, encoding: str) -> Iterator[str]:
    """The lines of a file, or of a descriptor such as that of standard input."""
    name = source.name if isinstance(source, Path) else "The input"
    try:
        with open(source, encoding=encoding, newline="", closefd=isinstance(source, Path)) as file:
            for number, line in enumerate(iter(partial(file.readline, LINE_CHARACTERS), ""), 1):
                if len(line) == LINE_CHARACTERS:
                    raise DistillError(
                        f"{name}, line {number}: longer than the limit of {LINE_CHARACTERS:,} characters. "
                        "Put each row on a line of its own."
                    )
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DistillError(
            f"{name} does not decode as {encoding} ({error}). "
            "Save it as UTF-8, or name its encoding, such as --encoding gb18030."
        ) from error


def find_header(name: str, rows: Sequence[Sequence[str]]) -> tuple[int, list[str]]:
    """Which of a table's first rows is its header, and the names of the columns. Titles may stand above it."""
    filled = {index: cells for index, row in enumerate(rows) if (cells := {c.strip().casefold() for c in row} - {""})}
    if not filled:
        raise DistillError(f"{name} has no header. Start it with a row of column names, such as text,label.")
    index = next(_likely_headers(rows, filled))
    columns = [heading(cell, position) for position, cell in enumerate(rows[index], 1)]
    if len(set(columns)) < len(columns):
        repeated = next(column for column in columns if columns.count(column) > 1)
        raise DistillError(f"{name} has two columns named {repeated!r}. Rename one of them.")
    return index, columns


def heading(cell: str, position: int) -> str:
    return cell.strip() or f"column {position}"


def _likely_headers(rows: Sequence[Sequence[str]], filled: Mapping[int, set[str]]) -> Iterator[int]:
    """Rows that could be the header, the likeliest first. `filled` has the cells of each row that has any."""
    yield from (index for index, cells in filled.items() if cells & {*TEXT_NAMES} and cells & {*LABEL_NAMES})

    # One well-known name near the top. A word that comes again below is a label, not a heading.
    for index in islice(filled, TITLES + 1):
        names = filled[index] & {*TEXT_NAMES, "label"}
        if names and not any(names & cells for below, cells in filled.items() if below > index):
            yield index

    # The first row of several cells, if it starts a table. In a file of one column it is only a text with a comma.
    wide = [index for index, cells in filled.items() if len(cells) > 1]
    if wide:
        above, table = [rows[i] for i in filled if i < wide[0]], [rows[i] for i in filled if i >= wide[0]]
        padded = all(len(title) == len(table[0]) and title[0] for title in above)
        regular = len(table) > 2 and all(len(row) == len(table[0]) for row in table)
        if not above or ((padded or regular) and len(wide) > len(table) / 2):
            yield wide[0]
    yield min(filled)


def without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    """Empty rows keep their place, so that `predict` stays in step with its input. Those at the end have none."""
    empty = 0
    for row in rows:
        if not any(row.values()):
            empty += 1
            continue
        yield from ({} for _ in range(empty))
        yield row
        empty = 0

"""CSV, TSV, and plain text of one text a line."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from hf_distill.data.table import (
    ROWS_ABOVE_HEADER,
    TEXT_NAMES,
    ReadOptions,
    Row,
    Table,
    find_header,
    read_lines,
    without_empty_end,
)
from hf_distill.errors import DistillError, listed
from hf_distill.limits import LINE_CHARACTERS


def read_plain_text(path: Path, options: ReadOptions) -> Table:
    first = [line for line in islice(read_lines(path, options.encoding), ROWS_ABOVE_HEADER) if line.strip()]
    if {*TEXT_NAMES} & {cell.strip().casefold() for line in first if "\t" in line for cell in line.split("\t")}:
        return read_delimited(path, options)  # Excel saves a tab-separated table as .txt
    if len(first) > 1 and all("\t" in line.lstrip() for line in first) and any("\t" in line.strip() for line in first):
        raise DistillError(
            f"Each line of {path.name} holds a tab, so it looks like a table, and a .txt file is one text a line. "
            "Save it as .tsv with a header, such as text and label."
        )
    return Table(path.name, ["text"], ({"text": line.rstrip("\r\n")} for line in read_lines(path, options.encoding)))


def read_delimited(path: Path, options: ReadOptions) -> Table:
    csv.field_size_limit(LINE_CHARACTERS)
    separators = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;"
    head = list(islice(read_lines(path, options.encoding), ROWS_ABOVE_HEADER))
    first = [_split(line, separators) for line in head]
    # The header alone decides the separator, since texts may hold any of them.
    index, columns = find_header(path.name, [cells for _, cells in first])
    separator = first[index][0]
    quoted = separator != "\t" or _follows_quoting(read_lines(path, options.encoding), len(columns))
    lines = islice(read_lines(path, options.encoding), index + 1, None)
    is_spaced = f"{separator} " in head[index]
    rows = without_empty_end(_rows(path, lines, index + 1, columns, separator, quoted, is_spaced))
    return Table(path.name, columns, rows, above_header=index)


def _split(line: str, separators: str) -> tuple[str, list[str]]:
    splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in separators}
    return max(splits.items(), key=lambda split: len(split[1]))


def _follows_quoting(lines: Iterable[str], width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Many data sets do not, and a quote in them is part of the text.

    Such a quote swallows whole rows, tabs and all, where a text of several lines seldom holds a tab.
    """
    try:
        cells = chain.from_iterable(csv.reader(lines, delimiter="\t", strict=True))
        like_rows = Counter(cell.count("\t") >= max(1, width - 1) for cell in cells if "\n" in cell)
    except csv.Error:
        return False
    return not like_rows[True] or like_rows[True] < like_rows[False]


def _with_leading_spaces(cells: list[str], lines: list[str], dialect: dict[str, Any]) -> list[str]:
    """pandas does not quote a completion that starts with a space. Only spaces before a quote are sure to be layout."""
    if not (lines[0].startswith(" ") or any(f"{dialect['delimiter']} " in line for line in lines)):
        return cells
    exact = next(csv.reader(lines, **dialect))
    return exact if [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in cells] else cells


def _rows(
    path: Path, lines: Iterable[str], skipped: int, columns: list[str], separator: str, quoted: bool, is_spaced: bool
) -> Iterator[Row]:
    """Under a header that `is_spaced`, as in `text, label`, a space after the separator is no part of a cell."""
    dialect: dict[str, Any] = {"delimiter": separator, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    lines, again = tee(lines)
    reader = csv.reader(lines, **dialect, strict=True, skipinitialspace=True)
    line, previous = skipped + 1, 0
    try:
        for cells in reader:
            if len(cells) > len(columns) and any(cell.strip() for cell in cells[len(columns) :]):
                raise DistillError(
                    f"{path.name}, line {line}: {len(cells)} cells under a header of {len(columns)} "
                    f"({listed(columns)}). Put quotes around a text that holds {separator!r}, "
                    "and remove any title above the header."
                )
            if 1 < len(cells) < len(columns) and previous + len(cells) == len(columns) + 1:
                raise DistillError(
                    f"{path.name}, line {line}: this line and the one before look like two halves of one row. Put "
                    f"quotes around a text that holds a line break, or give each row all {len(columns)} cells."
                )
            own_lines = list(islice(again, skipped + reader.line_num + 1 - line))
            yield dict(zip(columns, cells if is_spaced else _with_leading_spaces(cells, own_lines, dialect)))
            line, previous = skipped + reader.line_num + 1, len(cells)
    except csv.Error as error:
        raise DistillError(
            f"{path.name}, line {line}: {error}. Close each quoted cell, and write a quote inside it twice."
        ) from error

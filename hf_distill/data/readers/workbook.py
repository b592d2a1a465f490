"""One sheet of an Excel workbook."""

import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.data.table import ROWS_ABOVE_HEADER, ReadOptions, Row, Table, find_header
from hf_distill.errors import DistillError, first_line, listed
from hf_distill.limits import WORKBOOK_BYTES, check_size


def read_workbook(path: Path, options: ReadOptions) -> Table:
    try:
        import openpyxl
    except ImportError as error:
        raise DistillError("Reading xlsx needs openpyxl: `pip install openpyxl`.") from error
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        check_size(f"Unpacked, {path.name}", unpacked, WORKBOOK_BYTES, "Save the sheet as CSV, which has no limit.")
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise DistillError(
            f"{path.name} is not a whole xlsx workbook ({first_line(error)}). Save it again, without a password."
        ) from error
    sheet = _choose_sheet(path, workbook, options.sheet)
    name, rows = f"{path.name}, sheet {sheet.title!r}", _cells(sheet)
    first = list(islice(rows, ROWS_ABOVE_HEADER))
    index, columns = find_header(name, _as_grid(first))
    return Table(name, columns, _rows(workbook, chain(first[index + 1 :], rows), columns))


def _choose_sheet(path: Path, workbook: Any, name: str | None) -> Any:
    if name is None:
        visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        sheets = [sheet for sheet in visible if sum(map(any, islice(_cells(sheet), ROWS_ABOVE_HEADER))) > 1] or visible[
            :1
        ]
    else:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title == name]
    if len(sheets) != 1:
        raise DistillError(f"{path.name} has the sheets {listed(workbook.sheetnames)}. Name one of them with --sheet.")
    return sheets[0]


def _cells(sheet: Any) -> Iterator[list[str]]:
    """Each row as a CSV file would hold it."""
    sheet.reset_dimensions()  # some programs write a size of one cell, and some that of the whole grid
    for row in sheet.iter_rows(values_only=True):
        yield ["" if cell is None else str(cell) for cell in row]


def _as_grid(rows: list[list[str]]) -> list[list[str]]:
    """Rows of one width. A title in any column moves to the first, which is how `find_header` knows one."""
    width = max(map(len, rows), default=0)
    wide = any(sum(map(bool, row)) > 1 for row in rows)
    lone = [[cell for cell in row if cell] if wide and sum(map(bool, row)) == 1 else row for row in rows]
    return [row + [""] * (width - len(row)) for row in lone]


def _rows(workbook: Any, rows: Iterator[list[str]], columns: list[str]) -> Iterator[Row]:
    """Empty rows keep their place, except those at the end, which formatting alone can leave by the million."""
    empty = 0
    for cells in rows:
        if not any(cells):
            empty += 1
            continue
        yield from ({} for _ in range(empty))
        yield dict(zip(columns, cells))
        empty = 0
    workbook.close()

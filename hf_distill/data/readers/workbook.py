"""One sheet of an Excel workbook."""

import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.data.table import ROWS_ABOVE_HEADER, TEXT_NAMES, ReadOptions, Row, Table, find_header, without_empty_end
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
    below = _rows(name, workbook, chain(first[index + 1 :], rows), index + 1, columns)
    return Table(name, columns, without_empty_end(below), above_header=index)


def _choose_sheet(path: Path, workbook: Any, name: str | None) -> Any:
    if name is None:
        visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        starts = {sheet: [row for row in islice(_cells(sheet), ROWS_ABOVE_HEADER) if any(row)] for sheet in visible}
        filled = [sheet for sheet, rows in starts.items() if len(rows) > 1]
        # A sheet of notes has no column of texts.
        headed = [
            sheet for sheet in filled if any(cell.strip().casefold() in TEXT_NAMES for cell in chain(*starts[sheet]))
        ]
        sheets = headed or filled or visible[:1]
    else:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title == name]
    if len(sheets) != 1:
        raise DistillError(
            f"{path.name} has the sheets {listed(workbook.sheetnames)}. Name one with --sheet, or save it alone."
        )
    return sheets[0]


def _cells(sheet: Any) -> Iterator[list[str]]:
    """Each row as a CSV file would hold it."""
    sheet.reset_dimensions()  # some programs write a size of one cell, and some that of the whole grid
    try:
        for row in sheet.iter_rows(values_only=True):
            # Excel stores a carriage return under this name.
            yield ["" if cell is None else str(cell).replace("_x000D_", "\r") for cell in row]
    except (SyntaxError, zipfile.BadZipFile) as error:
        raise DistillError(f"The sheet {sheet.title!r} is damaged ({error}). Save the workbook again.") from error


def _as_grid(rows: list[list[str]]) -> list[list[str]]:
    """Rows of one width. A title in any column moves to the first, which is how `find_header` knows one."""
    width = max(map(len, rows), default=0)
    wide = any(sum(map(bool, row)) > 1 for row in rows)
    lone = [[cell for cell in row if cell] if wide and sum(map(bool, row)) == 1 else row for row in rows]
    return [row + [""] * (width - len(row)) for row in lone]


def _rows(name: str, workbook: Any, rows: Iterable[list[str]], skipped: int, columns: list[str]) -> Iterator[Row]:
    for number, cells in enumerate(rows, skipped + 1):
        if any(cells[len(columns) :]):
            raise DistillError(f"{name}, row {number}: a cell lies right of the table. Give its column a heading.")
        yield dict(zip(columns, cells))
    workbook.close()

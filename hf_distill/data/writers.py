"""Writing rows as JSON Lines, or as a table that is safe to open in a spreadsheet."""

import csv
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_distill.atomic import writing
from hf_distill.data.cells import is_file
from hf_distill.data.table import Row
from hf_distill.errors import DistillError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
LONGEST_BINARY_KEY = 64
"""In bytes: an id or a hash, which a later join needs."""
FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def check_writable(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (*SEPARATORS, ".jsonl"):
        raise DistillError(f"Cannot write {path.name!r}. End its name in .csv, .tsv or .jsonl.")
    if not path.parent.is_dir():
        raise DistillError(f"There is no folder {str(path.parent)!r}. Make it, or choose another --output.")
    if path.exists() and not overwrite:
        raise DistillError(f"{path} exists. Choose another --output, or pass --overwrite.")


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    separator = SEPARATORS.get(path.suffix.lower())
    # Excel takes a table for UTF-8 only if it starts with a byte-order mark.
    with writing(path, "utf-8-sig" if separator else "utf-8") as file:
        if separator is None:
            file.writelines(map(json_line, rows))
            return
        # All quoted, or a spreadsheet that splits on semicolons could find a formula in the middle of a text.
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def json_line(row: Row) -> str:
    return json.dumps({key: _writable(value) for key, value in row.items()}, ensure_ascii=False, default=str) + "\n"


def _writable(value: Any) -> Any:
    """An image that its row holds is written as its name."""
    if isinstance(value, bytes) and len(value) <= LONGEST_BINARY_KEY:
        return value.hex()
    if is_file(value):
        return value.get("path") if isinstance(value, dict) else None
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    value = _writable(value)
    text = (
        ""
        if value is None
        else json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict)
        else str(value)
    )
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

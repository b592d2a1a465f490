"""JSON Lines, and JSON as a list of rows or a mapping of columns."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from hf_distill.data.table import ReadOptions, Row, Table, read_lines
from hf_distill.errors import DistillError, listed
from hf_distill.limits import JSON_BYTES, check_size

EXAMPLE = '{"text": "...", "label": "..."}'


def read_json_lines(path: Path, options: ReadOptions) -> Table:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, options.encoding), 1):
            try:
                if line.strip():
                    yield _as_row(json.loads(line), f"{path.name}, line {number}")
            except (json.JSONDecodeError, RecursionError) as error:
                raise DistillError(
                    f"{path.name}, line {number} is not JSON ({error}). Write one object a line, such as {EXAMPLE}."
                ) from error

    return _table(path, rows)


def read_json(path: Path, options: ReadOptions) -> Table:
    check_size(path.name, path.stat().st_size, JSON_BYTES, "Save it as .jsonl, which is read a row at a time.")
    try:
        content = json.loads(path.read_text(options.encoding).removeprefix("\ufeff"))
    except (ValueError, LookupError, RecursionError) as error:
        # `Dataset.to_json` writes JSON Lines under this suffix. That reader also explains a file that does not decode.
        if not isinstance(error, json.JSONDecodeError) or error.msg == "Extra data":
            return read_json_lines(path, options)
        raise DistillError(f"{path.name} is not JSON ({error}). Write a list of objects such as {EXAMPLE}.") from error
    records = _records(content, path.name)
    return _table(path, lambda: (_as_row(each, f"{path.name}, item {n}") for n, each in enumerate(records, 1)))


def _records(content: Any, name: str) -> list[Any]:
    if isinstance(content, list):
        return content
    values = list(content.values()) if isinstance(content, dict) else []
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if values and all(isinstance(value, dict) for value in values):  # what `DataFrame.to_json` writes
        keys = dict.fromkeys(chain.from_iterable(values))
        return [{column: cells.get(key) for column, cells in content.items()} for key in keys]
    if values and not tables and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(content, row)) for row in zip(*values)]
    if values and not any(isinstance(value, list | dict) for value in values):
        return [content]
    raise DistillError(f"Cannot tell where the rows of {name} are. Write one list of objects such as {EXAMPLE}.")


def _as_row(value: Any, place: str) -> Row:
    if not isinstance(value, dict | str):
        raise DistillError(f"{place} is neither a text nor an object such as {EXAMPLE}.")
    return {"text": value} if isinstance(value, str) else value


def _table(path: Path, rows: Callable[[], Iterable[Row]]) -> Table:
    # Read twice: a key may be left out of any number of rows, as a label is of those that have none.
    spellings: dict[str, str] = {}
    names = {
        key: spellings.setdefault(key.strip().casefold(), key) for key in dict.fromkeys(chain.from_iterable(rows()))
    }

    if not names:
        raise DistillError(f"{path.name} has no rows. Add texts to it.")

    def respelt(row: Row) -> Row:
        renamed = {names[key]: value for key, value in row.items()}
        if len(renamed) < len(row):
            raise DistillError(f"{path.name} has a row whose keys differ only in case ({listed(row)}). Rename one.")
        return renamed

    return Table(path.name, list(spellings.values()), map(respelt, rows()))

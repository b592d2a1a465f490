"""Reading a file as a header and a stream of rows. Only Parquet needs more than the standard library."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError, first_line, listed

Row = Mapping[str, Any]

TEXT_NAMES = ("text", "sentence")
ROWS_INSPECTED = 200
LONGEST_CELL = 10_000_000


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


def read_table(path: Path, encoding: str = "utf-8-sig") -> Table:
    if not path.is_file():
        raise DistillError(f"There is no file {str(path)!r}. Check the path.")
    if path.suffix.lower() not in READERS:
        raise DistillError(f"Cannot read {path.name!r}. Save it as one of {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](path, encoding)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from file
    except (UnicodeError, LookupError) as error:
        raise DistillError(
            f"{path.name} does not decode as {encoding.removesuffix('-sig')} ({error}). "
            "Save it as UTF-8, or name its encoding, such as --encoding gb18030."
        ) from error


def _read_delimited(path: Path, encoding: str) -> Table:
    csv.field_size_limit(LONGEST_CELL)
    separators = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    number, separator, header = _find_header(path, _lines(path, encoding), separators)
    columns = [cell.strip() or f"column {position}" for position, cell in enumerate(header, 1)]
    if repeated := {name for name in columns if columns.count(name) > 1}:
        raise DistillError(f"{path.name} has two columns named {min(repeated)!r}. Rename one of them.")
    quoted = separator != "\t" or _follows_quoting(_lines(path, encoding), len(columns))
    lines = islice(_lines(path, encoding), number, None)
    return Table(path.name, columns, _rows(path, lines, number, columns, separator, quoted))


def _find_header(path: Path, lines: Iterable[str], separators: str) -> tuple[int, str, list[str]]:
    """The header's line number, separator and cells. The header alone decides the separator; texts may hold any."""
    above: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(islice(lines, ROWS_INSPECTED), 1):
        splits = {separator: next(csv.reader([line], delimiter=separator)) for separator in separators}
        separator = max(splits, key=lambda separator: len(splits[separator]))
        cells = splits[separator]
        filled = [cell.strip().casefold() for cell in cells if cell.strip()]
        if len(filled) > 1:
            # Lines of one cell above are titles if a spreadsheet padded them, or if this line is plainly a header.
            # Otherwise the first of them heads a table of one column.
            padded = all(len(title) == len(cells) and title[0] for _, _, title in above)
            if padded or {*TEXT_NAMES, "label"} & set(filled):
                return number, separator, cells
            break
        if filled:
            above.append((number, separator, cells))
    if not above:
        raise DistillError(f"{path.name} has no header. Start it with a row of column names, such as text,label.")
    return above[0]


def _follows_quoting(lines: Iterable[str], width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Many data sets do not, and a quote in them is part of the text."""
    try:
        records = csv.reader(lines, delimiter="\t", strict=True)
        return not any(cell.count("\t") >= max(1, width - 1) and "\n" in cell for cell in chain.from_iterable(records))
    except csv.Error:
        return False


def _rows(
    path: Path, lines: Iterable[str], skipped: int, columns: list[str], separator: str, quoted: bool
) -> Iterator[Row]:
    """Rows without content are kept, so that `predict` stays in step with its input."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise DistillError(
                    f"{path.name}, line {line}: {len(cells)} cells under a header of {len(columns)} "
                    f"({listed(columns)}). Put quotes around a text that holds {separator!r}, "
                    "and remove any title above the header."
                )
            if cells or len(columns) == 1:
                yield dict(zip(columns, cells))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DistillError(
            f"{path.name}, line {line}: {error}. Close each quoted cell, and write a quote inside it twice."
        ) from error


def _read_json_lines(path: Path, encoding: str) -> Table:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(_lines(path, encoding), 1):
            if line.strip():
                yield _json_object(line, f"{path.name}, line {number}")

    # A key may be left out of any number of rows, as a label is of those that have none.
    return Table(path.name, list(dict.fromkeys(chain.from_iterable(rows()))), rows())


def _json_object(line: str, place: str) -> Row:
    advice = 'Write one object on each line, such as {"text": "...", "label": "..."}.'
    try:
        row = json.loads(line)
    except ValueError as error:
        raise DistillError(f"{place} is not JSON ({error}). {advice}") from error
    if not isinstance(row, dict):
        raise DistillError(f"{place} is not a JSON object. {advice}")
    return row


def _read_parquet(path: Path, _encoding: str) -> Table:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DistillError("Reading Parquet needs pyarrow: `pip install pyarrow`.") from error
    try:
        file = pyarrow.parquet.ParquetFile(path)
    except (ValueError, OSError) as error:
        raise DistillError(f"{path.name} is not a whole Parquet file ({first_line(error)}). Save it again.") from error
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    names = {column: feature["names"] for column, feature in features.items() if "names" in feature}
    rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(4096))
    return Table(path.name, file.schema_arrow.names, rows, names)


READERS: dict[str, Callable[[Path, str], Table]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}

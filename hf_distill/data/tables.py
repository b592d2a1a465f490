"""Reading a file as a header and a stream of rows. Only Parquet needs more than the standard library."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError, first_line, listed

Row = Mapping[str, Any]

TEXT_NAMES = ("text", "sentence")
SEPARATORS = ",\t;|"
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
    sample = list(islice(_lines(path, encoding), ROWS_INSPECTED))
    # A file of one column has no separator to go by, and a comma in its texts must not be taken for one.
    one_column = bool(sample) and sample[0].strip().strip('"').casefold() in TEXT_NAMES
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    separator = usual if one_column else max(usual + SEPARATORS, key=lambda separator: _fit(sample, separator))
    width = 1 if one_column else _fit(sample, separator)[1]
    quoted = separator != "\t" or _follows_quoting(_lines(path, encoding), width)
    records = _records(path, _lines(path, encoding), separator, quoted)
    header = next((cells for _, cells in records if _is_header(cells, width)), None)
    if header is None:
        raise DistillError(f"{path.name} has no header. Start it with a row of column names, such as text,label.")
    columns = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    if repeated := {name for name in columns if columns.count(name) > 1}:
        raise DistillError(f"{path.name} has two columns named {min(repeated)!r}. Rename one of them.")
    return Table(path.name, columns, _rows(path, records, columns, separator))


def _fit(sample: Sequence[str], separator: str) -> tuple[int, int]:
    """How many rows this separator splits into the commonest number of cells, and that number."""
    widths = [len(cells) for cells in csv.reader(sample, delimiter=separator) if any(cells)]
    width = max(set(widths), key=lambda width: (widths.count(width), width), default=1)
    return (widths.count(width) if width > 1 else 0), width


def _is_header(cells: Sequence[str], width: int) -> bool:
    """A title above the table fills one cell at most. So does the header of one column beside an unnamed index."""
    filled = [cell for cell in cells if cell.strip()]
    return len(filled) >= min(2, width) or (len(cells) == 2 and not cells[0].strip())


def _follows_quoting(lines: Iterable[str], width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Many data sets do not, and a quote in them is part of the text."""
    try:
        records = csv.reader(lines, delimiter="\t", strict=True)
        return not any(cell.count("\t") >= max(1, width - 1) and "\n" in cell for cell in chain.from_iterable(records))
    except csv.Error:
        return False


def _records(path: Path, lines: Iterable[str], separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)  # type: ignore[arg-type]
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise DistillError(
            f"{path.name}, line {start}: {error}. Close each quoted cell, and write a quote inside it twice."
        ) from error


def _rows(path: Path, records: Iterable[tuple[int, list[str]]], columns: list[str], separator: str) -> Iterator[Row]:
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise DistillError(
                f"{path.name}, line {line}: {len(cells)} cells under a header of {len(columns)} ({listed(columns)}). "
                f"Put quotes around a text that holds {separator!r}."
            )
        yield dict(zip(columns, cells))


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

"""One reader for each kind of file. Only Parquet and xlsx need more than the standard library."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hf_distill.data.readers.conll import read_conll
from hf_distill.data.readers.delimited import read_delimited, read_plain_text
from hf_distill.data.readers.images import read_images
from hf_distill.data.readers.json_files import read_json, read_json_lines
from hf_distill.data.readers.parquet import read_parquet
from hf_distill.data.readers.workbook import read_workbook
from hf_distill.data.table import ReadOptions, Table
from hf_distill.errors import DistillError

READERS: dict[str, Callable[[Path, ReadOptions], Table]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_plain_text,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".conll": read_conll,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def read_table(path: Path, options: ReadOptions) -> Table:
    if path.is_dir():
        return read_images(path)
    if not path.is_file():
        raise DistillError(f"There is no file {str(path)!r}. Check the path.")
    if path.suffix.lower() not in READERS:
        raise DistillError(f"Cannot read {path.name!r}. Save it as one of {', '.join(READERS)}.")
    return replace(READERS[path.suffix.lower()](path, options), folder=path.parent)

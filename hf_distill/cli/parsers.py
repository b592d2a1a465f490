"""The flags that the commands without training arguments share, and the texts that those name."""

import argparse
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from hf_distill.data.readers import READERS, read_table
from hf_distill.data.table import ReadOptions, Table
from hf_distill.errors import DistillError

TEXTS_READ = 10_000


def model_parser(command: Callable[..., None], model_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"hf-distill {command.__name__}", description=command.__doc__)
    parser.add_argument("model", help=model_help)
    return parser


def serving_parser(command: Callable[..., None]) -> argparse.ArgumentParser:
    parser = model_parser(command, "An exported folder, or a Hub id.")
    add_data_flags(parser, "A file of texts")
    parser.add_argument(
        "--provider", default="cpu", help="An installed ONNX Runtime provider, such as cuda or openvino."
    )
    return parser


def add_data_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", type=Path, help=f"{purpose}: {', '.join(READERS)}, or a folder of images.")
    parser.add_argument("--text_column")
    parser.add_argument("--text_pair_column")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--sheet", help="The sheet of a workbook that has several.")


def first_texts(flags: argparse.Namespace, kind: Any) -> list[Any]:
    table, columns = read_texts(flags, kind)
    if not (texts := list(islice(filter(any, map(columns.read, table.rows)), TEXTS_READ))):
        raise DistillError(f"{table.name} has no texts. Add some, or leave out --data.")
    return texts


def read_texts(flags: argparse.Namespace, kind: Any) -> tuple[Table, Any]:
    table = read_table(flags.data, ReadOptions(flags.encoding, flags.sheet))
    columns = kind.find(table, flags.text_column, flags.text_pair_column)
    skipped = f", skipping {table.above_header} row(s) above the header" if table.above_header else ""
    print(f"Reading {columns} of {table.name}{skipped}.", file=sys.stderr)
    return table, columns


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)

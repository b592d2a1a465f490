"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

KEEP_HALF_CHARACTERS = "backslashreplace"
"""A JSON file can hold half of an emoji, which UTF-8 cannot. This writes the same escape back."""


@contextmanager
def writing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding=encoding, errors=KEEP_HALF_CHARACTERS, newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text)


@contextmanager
def replacing(target: Path, writes: bool) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `target`. Only the process that `writes` moves anything."""
    partial, previous = (target.with_name(f".{target.name}.{stage}") for stage in ("partial", "previous"))
    if writes:
        shutil.rmtree(partial, ignore_errors=True)
    yield partial
    if writes:
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)

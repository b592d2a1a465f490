"""CoNLL: a word on each line with its tag last, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from hf_distill.data.table import ROWS_INSPECTED, ReadOptions, Table, read_lines
from hf_distill.errors import DistillError

COMMENT = re.compile(r"# ?(\w[\w. ]*=|id\s|newdoc|newpar)")
"""A line with the word # has only tags after it."""


def read_conll(path: Path, options: ReadOptions) -> Table:
    word = int(all(map(_is_numbered, islice(_sentences(path, options), ROWS_INSPECTED))))
    rows = (
        {"tokens": [fields[word] for fields in lines], "tags": [fields[-1] for fields in lines]}
        for lines in _sentences(path, options, least=word + 2)
    )
    return Table(path.name, ["tokens", "tags"], rows)


def _is_numbered(lines: Sequence[list[str]]) -> bool:
    """Whether each word has its place in the sentence before it."""
    first = int(lines[0][0] != "0")
    return all(len(fields) > 2 and fields[0] == str(place) for place, fields in enumerate(lines, first))


def _tabs_part_the_fields(path: Path, options: ReadOptions) -> bool:
    """Then a space is part of a word, as in `New York`. In some files a tab stands before the tag alone."""
    lines = islice(read_lines(path, options.encoding), ROWS_INSPECTED)
    spaced = [" " in line for line in map(str.strip, lines) if "\t" in line]
    return sum(spaced) < len(spaced) / 2


def _by_tabs(line: str) -> list[str]:
    return [field.strip() for field in line.split("\t") if field.strip()] if "\t" in line.strip() else line.split()


def _sentences(path: Path, options: ReadOptions, least: int = 2) -> Iterator[Sequence[list[str]]]:
    numbered = enumerate(read_lines(path, options.encoding), 1)
    split = _by_tabs if _tabs_part_the_fields(path, options) else str.split
    lines = ((number, split(line)) for number, line in numbered if not COMMENT.match(line))
    for in_sentence, group in groupby(lines, lambda line: bool(line[1]) and line[1][0] != "-DOCSTART-"):
        if in_sentence:
            numbers, fields = zip(*group)
            if untagged := [number for number, each in zip(numbers, fields) if len(each) < least]:
                raise DistillError(f"{path.name}, line {untagged[0]}: a word has no tag. Put one after it, such as O.")
            yield fields

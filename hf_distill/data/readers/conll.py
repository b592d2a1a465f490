"""CoNLL: a word on each line with its tag last, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from hf_distill.data.table import ReadOptions, Row, Table, read_lines
from hf_distill.errors import DistillError

COMMENT = re.compile(r"# ?(\w[\w. ]*=|id\s|newdoc|newpar)")
"""A line with the word # has only tags after it."""


def read_conll(path: Path, options: ReadOptions) -> Table:
    return Table(path.name, ["tokens", "tags"], _sentences(path, options))


def _sentences(path: Path, options: ReadOptions) -> Iterator[Row]:
    numbered = enumerate(read_lines(path, options.encoding), 1)
    lines = ((number, line.split()) for number, line in numbered if not COMMENT.match(line))
    for in_sentence, group in groupby(lines, lambda line: bool(line[1]) and line[1][0] != "-DOCSTART-"):
        if in_sentence:
            numbers, fields = zip(*group)
            if untagged := [number for number, each in zip(numbers, fields) if len(each) < 2]:
                raise DistillError(f"{path.name}, line {untagged[0]}: a word has no tag. Put one after it, such as O.")
            yield {"tokens": [each[0] for each in fields], "tags": [each[-1] for each in fields]}

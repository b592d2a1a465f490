"""The texts and labels of each split, read from their tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hf_distill.data.columns import (
    Columns,
    find_label,
    find_texts,
    is_blank,
    is_header_again,
    matching_column,
    named_column,
)
from hf_distill.data.rows import Rows
from hf_distill.data.sources import SPLITS, find_tables
from hf_distill.data.table import ReadOptions, Table
from hf_distill.errors import DistillError
from hf_distill.limits import CLASSES
from hf_distill.losses.logits import NO_LABEL
from hf_distill.texts import Text

NO_LABEL_COLUMN = "none"
NO_LABELS = {"-100", "-100.0", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}
"""Our own mark, and what a spreadsheet shows where a formula found no label."""


@dataclass
class Corpus:
    columns: Columns
    class_names: list[str] | None
    """The names of a `ClassLabel` column, in its order."""
    ignored: list[str]
    """The files or splits that are none of train, validation and test."""
    splits: dict[str, Rows] = field(default_factory=dict)
    spellings: dict[str, int] = field(default_factory=dict)
    """Each label as it is written, and the number that stands for it in `splits`."""
    skipped: Counter[str] = field(default_factory=Counter)

    def label_counts(self, *splits: str) -> Counter[str]:
        labels = np.concatenate([self.splits[name].labels for name in splits or self.splits])
        counts = np.bincount(labels[labels != NO_LABEL], minlength=len(self.spellings))
        return +Counter(dict(zip(self.spellings, counts.tolist())))

    def summary(self) -> str:
        skipped = "".join(f"; skipped {count:,} {reason}" for reason, count in self.skipped.items())
        return f"Read {sum(map(len, self.splits.values())):,} rows: {self.columns}{skipped}."


def read_corpus(
    data: Any,
    scratch: Path,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    dataset_config: str | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    needed: str = "train",
    like: Columns | None = None,
) -> Corpus:
    """Read `data` into `scratch`, a folder that must outlive the corpus.

    A lone table is the `needed` split. One that has the text columns of `like` is read by those.
    """
    tables, ignored = find_tables(data, dataset_config, options, needed)
    first = tables[needed][0]
    if not first.peek():
        raise DistillError(f"{first.name} has no rows. Add texts to it.")
    known = like is not None and all(matching_column(first, name) for name in like.texts)
    texts = like.texts if like and known else find_texts(first, text_column, text_pair_column, label_column)
    every = [table for split in SPLITS for table in tables.get(split, ())]
    label = None if label_column == NO_LABEL_COLUMN else find_label(every, texts, label_column)
    class_names = next((table.class_names[label] for table in every if label in table.class_names), None)
    corpus = Corpus(Columns(texts, label), class_names, ignored)
    for split, parts in tables.items():
        corpus.splits[split] = Rows.write(_examples(parts, corpus), len(texts) == 2, scratch)
    if not len(corpus.splits[needed]):
        raise DistillError(f"The column {texts[0]!r} of {first.name} is empty. Name the texts with --text_column.")
    return corpus


def _examples(tables: Sequence[Table], corpus: Corpus) -> Iterator[tuple[Text, int]]:
    for table in tables:
        columns = Columns(tuple(named_column(table, name, "text_column") for name in corpus.columns.texts))
        column = matching_column(table, corpus.columns.label or "") or ""  # a split without it has no labels
        if table.above_header:
            corpus.skipped["above the header"] += table.above_header
        for row in table.rows:
            if is_header_again(row):
                corpus.skipped["repeating the header"] += 1
                continue
            if not any(text := columns.text(row)):
                corpus.skipped["empty" if all(map(is_blank, row.values())) else "without text"] += 1
                continue
            label = _label(row.get(column), table.class_names.get(column))
            yield text, NO_LABEL if label is None else corpus.spellings.setdefault(label, len(corpus.spellings))
            if len(corpus.spellings) > CLASSES:
                raise DistillError(
                    f"The column {column!r} of {table.name} has more than the limit of {CLASSES:,} different labels. "
                    "Check that --label_column names the classes."
                )


def _label(value: Any, class_names: list[str] | None) -> str | None:
    if isinstance(value, list | dict):
        raise DistillError(f"A label is {repr(value)[:60]}. Give each text one class: multi-label is not supported.")
    if is_blank(value):
        return None
    if class_names is not None:
        return class_names[int(value)] if value >= 0 else None  # the Hub hides a test set's labels as -1
    return None if str(value).strip() in NO_LABELS else str(value)

"""The inputs and labels of each split, read from their tables as the task says."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_distill.data.cells import is_blank
from hf_distill.data.columns import is_header_again, matching_column
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import Rows
from hf_distill.data.soft_labels import SoftLabels
from hf_distill.data.sources import SPLITS
from hf_distill.data.table import Table
from hf_distill.errors import DistillError, listed
from hf_distill.limits import CLASSES
from hf_distill.texts import Input

if TYPE_CHECKING:
    from hf_distill.tasks.base import Task

NO_LABEL_COLUMN = "none"


@dataclass(frozen=True)
class Named:
    """The columns that the user has named."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None
    soft_label: str | None = None
    """Only where a soft label is kept as a part of its input, being too large for memory."""


@dataclass
class Corpus:
    columns: Columns
    label_columns: tuple[str, ...]
    class_names: list[str] | None
    """The classes that the data declares, in its order."""
    soft_labels: SoftLabels | None = None
    splits: dict[str, Rows] = field(default_factory=dict)
    spellings: dict[str, int] = field(default_factory=dict)
    """Each class as it is written, and the number that stands for it in `splits`."""
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def soft_column(self) -> str | None:
        return self.soft_labels.column if self.soft_labels else self.columns.soft_label

    def number(self, split: str, spelling: str) -> int:
        self.counts[split][spelling] += 1
        number = self.spellings.setdefault(spelling, len(self.spellings))
        if number >= CLASSES:
            raise DistillError(
                f"The column {listed(self.label_columns)} has more than the limit of {CLASSES:,} different labels. "
                "Check that --label_column names the classes. For scores, use --task regression."
            )
        return number

    def label_counts(self, *splits: str) -> Counter[str]:
        return sum((self.counts[name] for name in splits or self.splits), Counter())

    def summary(self) -> str:
        labels = f", labels from {listed(self.label_columns)}" if self.label_columns else ", no column of labels"
        is_labelled = any(rows.labelled.any() for rows in self.splits.values())
        if is_labelled and {*self.label_columns} <= {*self.columns.texts}:  # a language model's text is its own label
            labels = ""
        labels += f", soft labels from {self.soft_column!r}" if self.soft_column else ""
        skipped = "".join(f"; skipped {count:,} {reason}" for reason, count in self.skipped.items())
        return f"Read {sum(map(len, self.splits.values())):,} rows: {self.columns}{labels}{skipped}."


def in_order(tables: Mapping[str, Sequence[Table]], needed: str) -> list[Table]:
    """Every table, those of the `needed` split first."""
    every = [table for split in dict.fromkeys((needed, *SPLITS)) for table in tables.get(split, ())]
    if not every[0].peek():
        raise DistillError(f"{every[0].name} has no rows. Add texts to it.")
    return every


def find_columns(task: Task, tables: Sequence[Table], named: Named) -> tuple[Columns, tuple[str, ...]]:
    """The columns of the inputs, and those of the labels."""
    columns = task.columns.find(tables[0], named.text, named.pair, named.label)
    columns = replace(columns, soft_label=named.soft_label)
    return columns, () if named.label == NO_LABEL_COLUMN else task.find_labels(tables, columns.texts, named.label)


def read_corpus(
    tables: Mapping[str, Sequence[Table]],
    task: Task,
    scratch: Path,
    named: Named,
    needed: str = "train",
    soft_labels: SoftLabels | None = None,
) -> Corpus:
    """Read the tables into `scratch`, a folder that must outlive the corpus."""
    every = in_order(tables, needed)
    columns, labels = find_columns(task, every, named)
    corpus = Corpus(columns, labels, task.declared_classes(every, labels), soft_labels)
    for split, parts in tables.items():
        soft = array("f")
        rows = corpus.splits[split] = Rows.write(_examples(parts, task, corpus, split, soft), scratch, task.identity)
        if soft_labels is not None:
            corpus.splits[split] = replace(rows, soft=np.array(soft).reshape(len(rows), len(soft_labels.classes)))
    if not len(corpus.splits[needed]):
        raise DistillError(
            f"The column {columns.texts[0]!r} of {every[0].name} is empty. Name the texts with --text_column."
        )
    return corpus


def _examples(
    tables: Sequence[Table], task: Task, corpus: Corpus, split: str, soft: array[float]
) -> Iterator[tuple[Input, Any]]:
    """Each row's soft label is added to `soft`."""
    for table in tables:
        columns = task.columns_in(table, corpus.columns)
        # A split without these columns has no labels.
        labels = tuple(matching_column(table, name) or "" for name in corpus.label_columns)
        example = task.reader(table, columns, labels, partial(corpus.number, split))
        if table.above_header:
            corpus.skipped["above the header"] += table.above_header
        for position, row in enumerate(table.rows, 1):
            if is_header_again(row):
                corpus.skipped["repeating the header"] += 1
                continue
            try:
                if any(value := columns.read(row)):
                    yield example(row, value)
                    if (stored := corpus.soft_labels) is not None:
                        is_spared = is_blank(cell := row.get(stored.column)) and split != "train"
                        soft.extend([np.nan] * len(stored.classes) if is_spared else stored.read(cell))
                else:
                    corpus.skipped["empty" if all(map(is_blank, row.values())) else "without text"] += 1
            except DistillError as error:
                raise DistillError(f"{table.name}, data row {position}: {error}") from error

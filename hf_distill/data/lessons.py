"""All that a student learns from: the training rows, texts without labels, and variants of both."""

import random
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from hf_distill.data.augmentation import variant
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import ROWS_AT_A_TIME, WHOLE, Rows
from hf_distill.data.splits import Splits
from hf_distill.texts import Input


@dataclass
class HeldOut:
    """The validation and test inputs, which nothing that is added to the training may repeat."""

    splits: Splits
    kind: type[Columns]
    identity: slice

    def __post_init__(self) -> None:
        scored = [self.marks(value) for value, _ in chain(self.splits.validation, self.splits.test)]
        self.known = {mark for marks in scored for mark in marks[1:]}
        # One text of a pair, such as a topic, may be common to all splits.
        for value, _ in self.splits.train if self.known else ():
            self.known.difference_update(self.marks(value))
        self.known.update(marks[0] for marks in scored)

    def marks(self, value: Input) -> list[int]:
        """Hashes of an input and, if it has several, of its texts. They ignore case and spaces."""
        if isinstance(value, bytes):
            return [xxhash.xxh3_64_intdigest(value)]
        texts = ["".join(text.casefold().split()) for text in self.kind.passages(value)[self.identity]]
        hashed = ["\n".join(texts), *(texts if len(texts) > 1 else ())]
        return [xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", text).encode()) for text in hashed]

    def absent_from(self, rows: Rows) -> Rows:
        return rows[np.fromiter((self.known.isdisjoint(self.marks(value)) for value, _ in rows), bool, len(rows))]


def new_rows(more: Rows, held_out: HeldOut) -> Rows:
    """Without held-out ones, or those that the training rows have already, where a key stands for the whole input."""
    unseen = more[~np.isin(more.keys, held_out.splits.train.keys)] if held_out.identity == WHOLE else more
    return held_out.absent_from(unseen)


def with_unlabelled(train: Rows, new: Rows, held_out: HeldOut) -> Rows:
    (example,) = train[:1].inputs()
    added = ((held_out.kind.added_beside(example, value), None) for value, _ in new)
    return train.rewritten(chain(train, added), held_out.identity)


def with_variants(rows: Rows, count: int, held_out: HeldOut, seed: int) -> Rows:
    """Up to `count` for each row. None has a gold label, since an edit may change what is right."""
    return rows.rewritten(chain(rows, ((each, None) for each in _variants(rows, count, held_out, seed))))


def _variants(rows: Rows, count: int, held_out: HeldOut, seed: int) -> Iterator[Any]:
    generator = random.Random(seed)
    for chunk in rows.sample(len(rows)).chunks(ROWS_AT_A_TIME):  # shuffled, since a file may be sorted by class
        sources = held_out.absent_from(chunk).inputs()
        for text in sources:
            made = (variant(text, generator.choice(sources), held_out.kind.has_words, generator) for _ in range(count))
            for each in dict.fromkeys(made):
                if each != text and held_out.known.isdisjoint(held_out.marks(each)):
                    yield each

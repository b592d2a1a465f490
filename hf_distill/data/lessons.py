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
from hf_distill.texts import Input, Text, as_words


@dataclass
class HeldOut:
    """The validation and test inputs, which nothing that is added to the training may repeat."""

    splits: Splits
    kind: type[Columns]
    identity: slice

    def __post_init__(self) -> None:
        scored = chain(self.splits.validation, self.splits.test)
        self.known = {mark for value, _ in scored for mark in self.marks(value)}

    def marks(self, value: Input) -> set[int]:
        """A hash of each text in an input that ignores case and spaces, so a list of words equals its text."""
        if isinstance(value, bytes):
            return {xxhash.xxh3_64_intdigest(value)}
        texts = ("".join(text.casefold().split()) for text in self.kind.passages(value)[self.identity])
        return {xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", text).encode()) for text in texts if text}

    def absent_from(self, rows: Rows) -> Rows:
        return rows[np.fromiter((self.known.isdisjoint(self.marks(value)) for value, _ in rows), bool, len(rows))]


def with_unlabelled(train: Rows, more: Rows, held_out: HeldOut) -> Rows:
    """Without those that `train` has already, where a key stands for the whole input."""
    new = held_out.absent_from(more[~np.isin(more.keys, train.keys)] if held_out.identity == WHOLE else more)
    (example,) = train[:1].inputs()
    added = ((_in_the_form_of(example, value) if held_out.kind.has_words else value, None) for value, _ in new)
    return train.rewritten(chain(train, added), held_out.identity)


def _in_the_form_of(example: Text, value: Text) -> Text:
    """A file of plain texts may go with data that has lists of words, or the reverse."""
    text, spans = as_words(value)
    return text if isinstance(example, str) else tuple(text[start:end] for start, end in spans)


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

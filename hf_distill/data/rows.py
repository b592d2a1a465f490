"""A split's rows: the inputs in a file on disk, and the labels in memory."""

import json
import unicodedata
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from hf_distill.data.soft_labels import COLUMN as SOFT
from hf_distill.errors import DistillError
from hf_distill.losses.logits import NO_LABEL
from hf_distill.texts import Input, parts

ROWS_AT_A_TIME, IMAGES_AT_A_TIME = 1000, 64
TYPES = {str: pyarrow.large_string(), tuple: pyarrow.list_(pyarrow.large_string()), bytes: pyarrow.large_binary()}
WHOLE = slice(None)
LEAST_SAMPLED = 30


@dataclass(frozen=True)
class Rows:
    store: datasets.Dataset
    positions: NDArray[np.int64]
    """Where each row's input is in the store."""
    labels: NDArray[Any]
    """Integers where each is one class, and otherwise objects of the task's own."""
    labelled: NDArray[np.bool_]
    keys: NDArray[np.uint64]
    """A hash of each input that ignores case and spacing, so that duplicates share it."""
    soft: NDArray[np.float32] | None = None
    """Stored probabilities of the classes, with NaN for a row that has none."""

    @classmethod
    def write(cls, rows: Iterable[tuple[Input, Any]], folder: Path, identity: slice = WHOLE) -> Rows:
        """A label of None is no label. `identity` picks the parts of an input that its key is made from."""
        path, stream = folder / f"{uuid.uuid4().hex}.arrow", iter(rows)
        chunk, labels, keys = list(islice(stream, 1)), list[Any](), array("Q")
        kind = type(chunk[0][0]) if chunk else str
        schema = pyarrow.schema([("input", TYPES[kind])])
        with pyarrow.OSFile(str(path), "wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
            while chunk:
                inputs = [each for each, _ in chunk]
                if strays := [each for each in inputs if type(each) is not kind]:
                    raise DistillError(f"The inputs mix texts and lists, as at {strays[0]!r:.60}. Keep to one form.")
                writer.write_batch(pyarrow.record_batch([inputs], schema=schema))
                labels.extend(label for _, label in chunk)
                keys.extend(_key(each, identity) for each in inputs)
                chunk = list(islice(stream, IMAGES_AT_A_TIME if kind is bytes else ROWS_AT_A_TIME))
        store, labelled = datasets.Dataset.from_file(str(path)), _labelled(labels)
        return cls(store, np.arange(len(labels)), _as_array(labels), labelled, np.frombuffer(keys, np.uint64))

    def rewritten(self, rows: Iterable[tuple[Input, Any]], identity: slice = WHOLE) -> Rows:
        """Other rows, in the same folder."""
        return Rows.write(rows, Path(self.store.cache_files[0]["filename"]).parent, identity)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> Rows:
        arrays: list[Any] = [self.positions, self.labels, self.labelled, self.keys, self.soft]
        return Rows(self.store, *(each[chosen] for each in arrays if each is not None))

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return (row for chunk in self.chunks(IMAGES_AT_A_TIME) for row in zip(chunk.inputs(), chunk.gold()))

    def chunks(self, size: int) -> Iterator[Rows]:
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def pairs(self) -> bool:
        return any(isinstance(each, tuple) and len(each) == 2 for each in self[:1].inputs())

    def inputs(self) -> list[Any]:
        return _as_inputs(self.store[self.positions.tolist()]["input"]) if len(self) else []

    def gold(self) -> list[Any]:
        return [label if labelled else None for label, labelled in zip(self.labels.tolist(), self.labelled)]

    def relabelled(self, change: Callable[[Any], Any]) -> Rows:
        return self.with_labels([None if label is None else change(label) for label in self.gold()])

    def with_labels(self, labels: list[Any]) -> Rows:
        return replace(self, labels=_as_array(labels), labelled=_labelled(labels))

    def sample(self, count: int, characters: int | None = None) -> Rows:
        """The `first` of a shuffled order, which is always the same."""
        return self[np.random.default_rng(0).permutation(len(self))[:count]].first(count, characters)

    def first(self, count: int, characters: int | None) -> Rows:
        """So many rows. Of long texts fewer are taken, to hold about so many characters."""
        rows = self[:count]
        if characters is None or self.store.features.type.field(0).type == TYPES[bytes]:
            return rows
        sizes = np.cumsum([sum(map(len, parts(text))) for text, _ in rows])
        return rows[: max(LEAST_SAMPLED, int(np.searchsorted(sizes, characters, "right")))]

    def share_among(self, others: Rows) -> float:
        return float(np.isin(self.keys, others.keys).mean())

    def glimpse(self) -> Rows:
        """A sample that even a large teacher answers in seconds."""
        return self.sample(300, characters=60_000)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(b"" if self.soft is None else self.soft.tobytes())
        for chunk in self.chunks(IMAGES_AT_A_TIME):
            digest.update(json.dumps([chunk.inputs(), chunk.gold()], default=_as_json).encode())
        return digest.hexdigest()

    def dataset(self, encode: Callable[[list[Any], list[Any]], Mapping[str, Any]]) -> datasets.Dataset:
        """The columns that `encode` makes of inputs and their labels. It may make several rows of one."""

        def encoded(columns: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
            rows = self[np.array(numbers)]
            return {
                **encode(_as_inputs(columns["input"]), rows.gold()),
                **({} if rows.soft is None else {SOFT: rows.soft}),
            }

        # Fingerprints of our own spare `datasets` from pickling the tokenizer, for a cache that is never reused.
        chosen = self.store.select(self.positions, new_fingerprint=uuid.uuid4().hex)
        return chosen.map(
            encoded,
            with_indices=True,
            batched=True,
            batch_size=4 * IMAGES_AT_A_TIME,
            remove_columns="input",
            new_fingerprint=uuid.uuid4().hex,
        )


def _as_inputs(stored: list[Any]) -> list[Any]:
    return [tuple(each) if isinstance(each, list) else each for each in stored]


def _labelled(labels: list[Any]) -> NDArray[np.bool_]:
    return np.array([each is not None for each in labels], bool)


def _as_array(labels: list[Any]) -> NDArray[Any]:
    if all(label is None or type(label) is int for label in labels):
        return np.fromiter((NO_LABEL if label is None else label for label in labels), np.int64, len(labels))
    return np.fromiter(labels, object, len(labels))


def _as_json(value: Any) -> Any:
    return xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else value.tolist()


def _key(value: Input, identity: slice) -> int:
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    plain = "\n".join(" ".join(part.casefold().split()) for part in parts(value)[identity])
    return xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", plain).encode())

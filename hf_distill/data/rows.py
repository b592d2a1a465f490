"""A split's rows: the texts in a file on disk, and a few bytes for each row in memory."""

import unicodedata
import uuid
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from hf_distill.losses.logits import NO_LABEL
from hf_distill.texts import Text, parts

TEXT_COLUMNS = ("text", "text_pair")
ROWS_AT_A_TIME = 1000


@dataclass(frozen=True)
class Rows:
    store: datasets.Dataset
    positions: NDArray[np.int64]
    """Where each row's text is in the store."""
    labels: NDArray[np.int64]
    keys: NDArray[np.uint64]
    """A hash of each text that ignores case and spacing, so that duplicates share it."""

    @classmethod
    def write(cls, rows: Iterable[tuple[Text, int]], pairs: bool, folder: Path) -> "Rows":
        path, stream = folder / f"{uuid.uuid4().hex}.arrow", iter(rows)
        schema = pyarrow.schema((name, pyarrow.large_string()) for name in TEXT_COLUMNS[: 1 + pairs])
        labels, keys = array("q"), array("Q")
        with pyarrow.OSFile(str(path), "wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
            while chunk := list(islice(stream, ROWS_AT_A_TIME)):
                texts = [parts(text) for text, _ in chunk]
                writer.write_batch(pyarrow.record_batch(list(map(list, zip(*texts))), schema=schema))
                labels.extend(label for _, label in chunk)
                keys.extend(map(_key, texts))
        store = datasets.Dataset.from_file(str(path))
        return cls(store, np.arange(len(labels)), np.frombuffer(labels, np.int64), np.frombuffer(keys, np.uint64))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> "Rows":
        return Rows(self.store, self.positions[chosen], self.labels[chosen], self.keys[chosen])

    @property
    def labelled(self) -> NDArray[np.bool_]:
        return self.labels != NO_LABEL

    @property
    def pairs(self) -> bool:
        return len(self.store.column_names) == 2

    def renumbered(self, numbers: Sequence[int]) -> "Rows":
        """Label i becomes `numbers[i]`."""
        table = np.array([*numbers, NO_LABEL])
        return replace(self, labels=table[np.where(self.labelled, self.labels, -1)])

    def sample(self, count: int) -> "Rows":
        return self[np.random.default_rng(0).permutation(len(self))[:count]]

    def texts(self) -> list[Text]:
        columns = self.store[self.positions.tolist()]
        return list(zip(*columns.values())) if self.pairs else columns["text"]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(self.labels.tobytes())
        for start in range(0, len(self), ROWS_AT_A_TIME):
            digest.update(repr(self[start : start + ROWS_AT_A_TIME].texts()).encode())
        return digest.hexdigest()

    def tokenized(self, tokenizer: Any, max_length: int) -> datasets.Dataset:
        """The rows as the trainer takes them. The texts stay, for a teacher that has another tokenizer."""

        def encode(columns: dict[str, list[str]], rows: list[int]) -> dict[str, Any]:
            encoded = tokenizer(
                *(columns[name] for name in self.store.column_names), truncation=True, max_length=max_length
            )
            return {**encoded, "length": list(map(len, encoded["input_ids"])), "labels": self.labels[rows]}

        # Fingerprints of our own spare `datasets` from pickling the tokenizer, for a cache that is never reused.
        chosen = self.store.select(self.positions, new_fingerprint=uuid.uuid4().hex)
        return chosen.map(encode, with_indices=True, batched=True, new_fingerprint=uuid.uuid4().hex)


def _key(texts: Sequence[str]) -> int:
    plain = "\n".join(" ".join(part.casefold().split()) for part in texts)
    return xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", plain).encode())

"""Examples as the trainer takes them."""

from collections.abc import Sequence
from typing import Any

import datasets

from hf_distill.data.labels import Classes
from hf_distill.data.sources import Example

TEXT_COLUMNS = ("text", "text_pair")
ROWS_AT_A_TIME = 10_000


def as_dataset(examples: Sequence[Example], classes: Classes) -> datasets.Dataset:
    parts = zip(*([example.text] if isinstance(example.text, str) else example.text for example in examples))
    labels = [classes.number(example.label) for example in examples]
    return datasets.Dataset.from_dict({**dict(zip(TEXT_COLUMNS, map(list, parts))), "labels": labels})


def tokenize(dataset: datasets.Dataset, tokenizer: Any, max_length: int) -> datasets.Dataset:
    """The texts stay, for a teacher that has another tokenizer."""

    def encode(rows: dict[str, list[Any]]) -> dict[str, Any]:
        texts = [rows[column] for column in TEXT_COLUMNS if column in rows]
        encoded = tokenizer(*texts, truncation=True, max_length=max_length)
        return {**encoded, "length": list(map(len, encoded["input_ids"]))}

    # A fingerprint of our own spares `datasets` from pickling the tokenizer for a cache that is not used.
    return dataset.map(encode, batched=True, batch_size=ROWS_AT_A_TIME, new_fingerprint="tokenized")

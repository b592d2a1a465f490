"""Holding out the validation and test rows that the data does not bring."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from hf_distill.data.columns import Text
from hf_distill.data.labels import Classes
from hf_distill.data.sources import Example
from hf_distill.errors import DistillError

BUCKETS = 10
BUCKET_OF = {"test": 0, "validation": 1}
RARE_CLASS_ROWS = 5


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    test_is_automatic: bool
    notes: list[str]


def complete_splits(given: Mapping[str, list[Example]], classes: Classes) -> Splits:
    """Each missing split takes a tenth of the training rows.

    A hash of the text decides, so duplicates stay together and adding rows does not reshuffle the old ones.
    """
    labelled = any(example.label is not None for example in given["train"])
    usable = {name: rows for name, rows in given.items() if any(not labelled or row.label is not None for row in rows)}
    notes = [f"The {name} split has no labels and is not used." for name in given if name not in usable]
    if "validation" in usable and "test" not in usable:
        # The teacher may have seen any training row, so the rows that it has not seen go where they count.
        usable["test"] = usable.pop("validation")
        notes.append("With no test split, the validation split is the test set, and nothing is tuned on it.")
    missing = {bucket: name for name, bucket in BUCKET_OF.items() if name not in usable}

    rows = usable.get("train", [])
    keys = [_key(row.text) for row in rows]
    numbers = [classes.number(row.label) for row in rows]
    sizes = Counter(numbers)
    trained = Counter(number for key, number in zip(keys, numbers) if key % BUCKETS not in missing)
    scored = [(key, number) for key, number, row in zip(keys, numbers, rows) if row.label is not None or not labelled]
    rare = {key for key, number in scored if sizes[number] < RARE_CLASS_ROWS or not trained[number]}
    held_out = {key: missing[key % BUCKETS] for key, _ in scored if key % BUCKETS in missing and key not in rare}

    splits = {**usable, "train": [], **{name: [] for name in missing.values()}}
    for key, row in zip(keys, rows):
        splits[held_out.get(key, "train")].append(row)
    if empty := [name for name, part in splits.items() if not part]:
        raise DistillError(
            f"{len(scored)} usable rows leave none for the {empty[0]} split. Add rows (hundreds at the least, for a "
            "useful student), or give a folder of train, validation and test files."
        )
    learnt = {key for key in keys if key not in held_out}
    if repeated := sum(_key(row.text) in learnt for row in splits["test"]):
        notes.append(f"{repeated:,} of the {len(splits['test']):,} test texts occur in the training rows too.")
    return Splits(splits["train"], splits["validation"], splits["test"], "test" in missing.values(), notes)


def _key(text: Text) -> int:
    parts = [text] if isinstance(text, str) else text
    return xxhash.xxh3_64_intdigest("\n".join(" ".join(part.casefold().split()) for part in parts).encode())

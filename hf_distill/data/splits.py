"""Holding out the validation and test rows that the data does not bring."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from hf_distill.data.rows import Rows
from hf_distill.errors import DistillError

BUCKETS = 10
BUCKET_OF = {"test": 0, "validation": 1}
RARE_CLASS_ROWS = 5


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows
    test: Rows
    validation_is_automatic: bool
    test_is_automatic: bool
    notes: list[str]
    chosen_by: str | None
    """Identifies the validation rows, if they are half of the given test split."""


def complete_splits(given: Mapping[str, Rows], chooses_by_labels: bool = False) -> Splits:
    """Each missing split takes a tenth of the training rows.

    A hash of the text decides, so duplicates stay together and adding rows does not reshuffle the old ones.
    With `chooses_by_labels`, a validation split without labels is of no use where the test split can share its own.
    """
    rows = given["train"]
    labelled = rows.labelled.any()
    with_labels = {name for name, part in given.items() if part.labelled.any()}
    # Agreement is all that a split without labels can show, unless its soft labels stand in.
    needs_labels = set(given) if labelled else {"test"} if with_labels and rows.soft is None else set()
    splits = {
        name: part for name, part in given.items() if name in with_labels or (name not in needs_labels and len(part))
    }
    notes = [f"The {name} split has no labels and is not used." for name in given if name not in splits]
    if "validation" in splits and "test" not in splits:
        # The teacher may have seen any training row, so the rows that it has not seen go where they count.
        splits["test"] = splits.pop("validation")
        notes.append("With no test split, the validation split is the test set, and nothing is tuned on it.")
    only_test_has_labels = len(with_labels) == 1 and not labelled and rows.soft is None
    chosen_by = None
    if chooses_by_labels and only_test_has_labels and (halves := _halved(splits["test"])):
        splits, chosen_by = splits | halves, _identity(halves["validation"])
        notes = [f"Only the {with_labels.pop()} split has labels, so it is halved: a validation and a test set."]
    missing = {name: bucket for name, bucket in BUCKET_OF.items() if name not in splits}

    buckets = (rows.keys % np.uint64(BUCKETS)).astype(np.uint8)
    drawn = np.isin(buckets, list(missing.values()))
    scored = rows.labelled if labelled else np.ones(len(rows), bool)  # a row without a label is of more use in training
    # 0 for no label. Labels that are no single class all count as one.
    classes = (rows.labelled if rows.labels.dtype == object else rows.labels.clip(min=-1) + 1).astype(np.int16)
    sizes = np.bincount(classes)
    rare = (sizes < RARE_CLASS_ROWS) | (np.bincount(classes[~drawn], minlength=len(sizes)) == 0)
    held_out = drawn.copy()  # among the drawn rows only, since `isin` takes several times the memory of its input
    held_out[drawn] = np.isin(
        rows.keys[drawn], np.setdiff1d(rows.keys[scored & drawn], rows.keys[scored & rare[classes]])
    )

    splits |= {"train": rows[~held_out], **{name: rows[held_out & (buckets == each)] for name, each in missing.items()}}
    if empty := [name for name, part in splits.items() if not len(part)]:
        raise DistillError(
            f"{scored.sum()} usable rows leave none for the {empty[0]} split. Add rows (hundreds at the least, for a "
            "useful student), or give a folder of train, validation and test files."
        )
    parts = splits["train"], splits["validation"], splits["test"]
    return Splits(*parts, "validation" in missing, "test" in missing, notes, chosen_by)


def halved_again(test: Rows, chosen_by: str | None) -> dict[str, Rows]:
    """The two splits that a budget made of these rows, or nothing if they are not the ones that it halved."""
    halves = _halved(test) if chosen_by else {}
    return halves if halves and _identity(halves["validation"]) == chosen_by else {}


def _identity(rows: Rows) -> str:
    return xxhash.xxh3_128_hexdigest(np.unique(rows.keys).tobytes())


def _halved(rows: Rows) -> dict[str, Rows]:
    """A test and a validation split, or nothing if one would be empty."""
    halves = {name: rows[rows.keys % np.uint64(2) == half] for name, half in BUCKET_OF.items()}
    return halves if all(map(len, halves.values())) else {}

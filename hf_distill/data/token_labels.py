"""A language model's soft labels as a table holds them: see docs/data.md for the format."""

import base64
import binascii
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_distill.data.cells import unpacked
from hf_distill.errors import DistillError
from hf_distill.exchanges import Exchange

FORMAT_VERSION, TOP_K = 1, 32


def record_type(top_k: int) -> np.dtype[Any]:
    """One scored token."""
    return np.dtype([("ids", "<u4", top_k), ("log_probabilities", "<f2", top_k + 1)])


def as_cell(
    row: Exchange, targets: Sequence[int], ids: NDArray[Any], log_probabilities: NDArray[Any]
) -> dict[str, Any]:
    records = np.empty(len(ids), record_type(ids.shape[1]))
    records["ids"], records["log_probabilities"] = ids, log_probabilities.clip(np.finfo(np.float16).min)
    header = {"format_version": FORMAT_VERSION, "top_k": ids.shape[1], "checksum": _checksum(targets)}
    return header | {"text": _text_checksum(row), "tokens": base64.b64encode(records.tobytes()).decode()}


def is_cell(cell: Any) -> bool:
    return isinstance(given := unpacked(cell), dict) and given.keys() >= {
        "format_version",
        "top_k",
        "checksum",
        "tokens",
    }


def read_cell(row: Exchange, targets: Sequence[int]) -> NDArray[Any]:
    """A record for each of these scored tokens."""
    given = unpacked(row.soft_label)
    if not is_cell(given):
        raise DistillError(f"A soft label is {row.soft_label!r:.60}. Write a language model's with `hf-distill label`.")
    if given["format_version"] != FORMAT_VERSION:
        raise DistillError(
            f"The soft labels have format version {given['format_version']!r}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade hf_distill."
        )
    if given["checksum"] != _checksum(targets):
        raise DistillError(
            "A soft label was made for other tokens than its row has. Use a student with the teacher's tokenizer and "
            "chat template, and label the file again if its texts or max_length have changed."
        )
    if given.get("text") not in (None, _text_checksum(row)):
        raise DistillError(f"A soft label was made for another prompt than {row.prompt!r:.60}. Label the file again.")
    try:
        return np.frombuffer(base64.b64decode(given["tokens"]), record_type(given["top_k"])).reshape(len(targets))
    except (binascii.Error, ValueError, TypeError) as error:
        raise DistillError(f"A soft label is damaged ({error}). Label the file again.") from error


def _checksum(targets: Sequence[int]) -> int:
    return zlib.crc32(np.array(targets, "<u4").tobytes())


def _text_checksum(row: Exchange) -> int:
    return zlib.crc32("\n".join(row.in_words()).encode())

"""The values in a table's cells, where a text file has turned numbers and lists into text."""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hf_distill.errors import DistillError, listed
from hf_distill.limits import check_text

NO_LABELS = {"-100", "-100.0", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"}
"""Our own mark, and what a spreadsheet shows where a formula found no label."""
QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
NUMPY_PARTS = re.compile(
    rf"(?P<quoted>{QUOTED.pattern})|(?P<gap>(?<=\}})\s+(?=\{{))|\b(np\.\w+|array)(?=\()|,\s*dtype=\w+"
)
"""As in `np.int64(1)`, `array([1], dtype=int32)` and `[{...} {...}]`."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def has_no_label(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, str | int | float) and str(value).strip() in NO_LABELS)


def is_file(value: Any) -> bool:
    """An image's content, or the dict in which `datasets` keeps one."""
    return isinstance(value, bytes) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def as_string(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise DistillError(
            f"A text is a {type(value).__name__}: {repr(value)[:60]}. Set --text_column to a column of text."
        )
    return "" if is_blank(value) else check_text(str(value)).strip()


def as_class(value: Any, class_names: Sequence[str] | None) -> str | None:
    """A label as it is spelt, or None for no label."""
    if has_no_label(value):
        return None
    if class_names is not None and not isinstance(value, str):
        if value >= len(class_names):
            raise DistillError(f"The label {value} is past the classes. Use {listed(class_names)}, or their numbers.")
        return class_names[int(value)] if value >= 0 else None  # the Hub hides a test set's labels as -1
    return str(value)


def as_number(value: Any) -> float | None:
    """None for what is no finite number. A decimal comma is read, unless it could mark thousands."""
    if isinstance(value, str):
        value = re.sub(r"^(\s*[-+]?\d+),(\d{1,2}|\d{4,}|(?<=\b0,)\d{3})\s*$", r"\1.\2", value)
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    try:
        number = float(value)
    except TypeError, ValueError:
        return None
    return number if math.isfinite(number) else None


def unpacked(value: Any) -> Any:
    """A list or a dict, also from the text that JSON, Python or numpy writes for one. All else stays as it is."""
    match found := _parsed(value):
        case {"choices": list(choices)} if len(found) == 1:  # Label Studio's several labels
            return choices
    return found


def _parsed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if not (isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}")):
        return list(value) if isinstance(value, tuple) else value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if (in_python := NUMPY_PARTS.sub(_without_numpy, text)) != text:
            return ast.literal_eval(in_python)
        between = QUOTED.sub("", text[1:-1])
        if "{" in text[:1] + between:
            return ast.literal_eval(text)
        if not between.replace(",", "").strip():  # numpy puts no commas between texts, and Python would join them
            return [ast.literal_eval(item) for item in QUOTED.findall(text)]
        if re.fullmatch(r"[-+\d\s.,e]+", text[1:-1]):
            return [ast.literal_eval(item) for item in text[1:-1].replace(",", " ").split()]
    return value


def _without_numpy(part: re.Match[str]) -> str:
    return part["quoted"] or ("," if part["gap"] else "")


def is_list(value: Any) -> bool:
    return isinstance(unpacked(value), list)


def split_names(cell: str) -> list[str]:
    """Labels that share a cell, with commas, semicolons, bars or doccano's # between them."""
    names = re.split(r"[,;|，；、]|\b#\b", cell.strip().removeprefix("[").removesuffix("]"))
    return [name.strip() for name in names if name.strip()]

"""Matching the classes of two models, or of a model and a data set, by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from hf_distill.errors import DistillError, listed


def class_names(model: Any) -> list[str] | None:
    """A model's classes in the order of its outputs; None for a user's module that does not name them."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    return [str(names[index]) for index in sorted(names, key=int)] if names else None


def are_placeholders(names: Sequence[str]) -> bool:
    return all(name == f"LABEL_{index}" for index, name in enumerate(names))


def label_maps(names: Sequence[str]) -> dict[str, Any]:
    """The two config fields that name a model's classes."""
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def plain_name(name: str) -> str:
    """Without case, outer spaces or Unicode variants. 1.0 becomes 1: a column with gaps is often saved as floats."""
    plain = unicodedata.normalize("NFKC", name).strip().casefold()
    is_float = re.fullmatch(r"-?\d{1,9}(\.\d*|(\.\d*)?e\+0\d)", plain)
    return str(int(float(plain))) if is_float and float(plain).is_integer() else plain


def find_classes(wanted: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """The position of each wanted name. Plain names are compared, unless that would merge two classes."""
    exact = {name: index for index, name in enumerate(names)}
    loose: dict[str, int | None] = {}
    for index, name in enumerate(names):
        key = plain_name(name)
        loose[key] = None if key in loose else index
    return [exact.get(name, exact.get(name.strip(), loose.get(plain_name(name)))) for name in wanted]


def class_order(student: Sequence[str] | None, teacher: Sequence[str] | None) -> list[int] | None:
    """For each of the student's classes, the teacher's output that holds it; None if they line up already."""
    if student is None or teacher is None or list(student) == list(teacher):
        return None
    if len(student) == len(teacher) and (are_placeholders(student) or are_placeholders(teacher)):
        return None
    order = [index for index in find_classes(student, teacher) if index is not None]
    if len(student) != len(teacher) or len(set(order)) != len(teacher):
        raise DistillError(
            f"The student has {len(student)} classes ({listed(student)}) and the teacher {len(teacher)} "
            f"({listed(teacher)}). Classes are matched by name: give the student the teacher's names in `id2label`."
        )
    return order

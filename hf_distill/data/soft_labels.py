"""A teacher's probabilities as a table holds them: see docs/data.md for the format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_distill.classes import find_classes
from hf_distill.data.cells import as_number, unpacked
from hf_distill.data.columns import cells
from hf_distill.data.table import Table
from hf_distill.errors import DistillError, listed

COLUMN, FORMAT_VERSION = "soft_labels", 1
TOLERANCE = 0.02
"""For probabilities that were rounded."""


def as_cell(classes: Sequence[str], probabilities: Sequence[float]) -> dict[str, Any]:
    """Six significant digits, since a high temperature brings out the smallest probabilities."""
    rounded = (float(f"{each:.6g}") for each in probabilities)
    return {"format_version": FORMAT_VERSION, "probabilities": dict(zip(classes, rounded, strict=True))}


@dataclass
class SoftLabels:
    column: str
    classes: Sequence[str]
    exclusive: bool
    """Whether a row has one class, so that its probabilities sum to 1."""
    _places: dict[tuple[str, ...], list[Any]] = field(default_factory=dict, repr=False)

    def read(self, cell: Any) -> NDArray[np.float32]:
        """In the order of `classes`. A class that the cell does not name has the probability 0."""
        given, found = _content(cell), np.zeros(len(self.classes), np.float32)
        if isinstance(given, list) and len(given) != len(found):
            raise DistillError(
                f"A soft label has {len(given)} numbers for {len(found)} classes ({listed(self.classes)}). "
                "Give one for each class, in that order."
            )
        numbers = list(map(as_number, given if isinstance(given, list) else given.values()))
        if not all(number is not None and 0 <= number <= 1 for number in numbers):
            raise DistillError(f"A soft label is {given!r:.80}. Give probabilities from 0 to 1, not logits or percent.")
        found[slice(None) if isinstance(given, list) else self._placed(tuple(given))] = numbers
        if self.exclusive and abs(found.sum() - 1) > TOLERANCE:
            raise DistillError(
                f"A soft label sums to {found.sum():.3g}, not to 1: {given!r:.80}. Divide it by its sum, or use the "
                "task multi-label if a text can have several classes."
            )
        return found / found.sum() if self.exclusive else found

    def _placed(self, names: tuple[str, ...]) -> list[Any]:
        if names not in self._places:
            places = find_classes(map(str, names), self.classes)
            if strays := [name for name, place in zip(names, places) if place is None]:
                raise DistillError(
                    f"A soft label has the class(es) {listed(strays)}, but the classes are {listed(self.classes)}. "
                    "Rename them, or list all classes with --class_names."
                )
            self._places = {names: places}  # most rows name the same classes as the one before
        return self._places[names]


def soft_classes(table: Table, column: str) -> list[str]:
    """The classes that the first rows name: in their order if all have the same, and otherwise sorted."""
    orders = {tuple(map(str, each)) for each in map(_content, cells(table, column)) if isinstance(each, dict)}
    names = list(*orders) if len(orders) == 1 else sorted({name for order in orders for name in order})
    if not names:
        raise DistillError(
            f"The soft labels in {column!r} of {table.name} do not name their classes. List those, in order, "
            "with --class_names."
        )
    return names


def _content(cell: Any) -> list[Any] | dict[str, Any]:
    given = unpacked(cell)
    if isinstance(given, dict) and given.keys() >= {"format_version", "probabilities"}:
        if as_number(given["format_version"]) != FORMAT_VERSION:
            raise DistillError(
                f"The soft labels have format version {given['format_version']!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade hf_distill."
            )
        given = given["probabilities"]
    if isinstance(given, list) and given and all(_is_scored(each) for each in given):  # as a pipeline answers
        return {each["label"]: each["score"] for each in given}
    if isinstance(given, dict):  # Arrow gives every row all the names, with None for those that it lacks
        return {name: value for name, value in given.items() if value is not None}
    if not isinstance(given, list):
        raise DistillError(f"A soft label is {cell!r:.60}. Give a list of probabilities, or a dict of them by class.")
    return given


def _is_scored(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"label", "score"}

"""The settings that have a structure, from any of their forms: a Python value, a flag or a config's text."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from hf_distill.errors import DistillError

Feature = int | str
"""A layer's index or a module's name."""
LayerMap = str | list[tuple[Feature, Feature]]
Points = list[tuple[float, float]]
"""Shares of the training, each with its value."""
LAYERS_FIRST = "layers_first"


def number(name: str, value: Any, allowed: str = "of 0 or more", low: float = 0, high: float = math.inf) -> float:
    """Always a float: a hyperparameter search casts each trial's value to the type that it finds."""
    try:
        parsed = float(value)
    except TypeError, ValueError:
        parsed = math.nan
    if not (math.isfinite(parsed) and low <= parsed <= high):
        raise DistillError(f"{name} is {value!r}. Use a number {allowed}.")
    return parsed


def setting(name: str, value: Any) -> float:
    """The temperature, alpha or a weight."""
    if name == "temperature":
        return number(name, value, "above 0, such as 4", low=math.ulp(0))
    return (
        number(name, value, "from 0 (labels only) to 1 (teacher only)", high=1)
        if name == "alpha"
        else number(name, value)
    )


def layer_map(value: Any) -> LayerMap:
    if value in ("uniform", "last"):
        return str(value)
    pairs = value
    if isinstance(value, str):
        sides = [int(side) if re.fullmatch(r"-?\d+", side) else side for side in re.findall(r"[\w.-]+", value)]
        is_paired = len(sides) % 2 == 0 and len(sides) // 2 <= len(re.findall("[:,]", value))
        pairs = list(zip(sides[::2], sides[1::2])) if is_paired else []
    if not (isinstance(pairs, list | tuple) and pairs and all(map(_is_pair, pairs))):
        raise DistillError(
            f"layer_map is {value!r}. Use 'uniform', 'last', or (student, teacher) pairs of layer numbers or module "
            "names, such as [(1, 4), (2, 8)] or 1:4,2:8."
        )
    return [(student, teacher) for student, teacher in pairs]


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(side, int | str) for side in pair)


def losses(value: Any) -> dict[str, float]:
    given = _mapping("losses", value, "cosine=2,attention_kl=0.5")
    return {name: number(f"The weight of {name}", weight) for name, weight in given.items()}


def schedule(value: Any) -> str | dict[str, Points]:
    if value == LAYERS_FIRST:
        return LAYERS_FIRST
    given = _mapping("schedule", value, f"temperature=8:2,hidden_weight=1:1:0; or {LAYERS_FIRST}")
    return {name: _points(name, values) for name, values in given.items()}


def _points(name: str, values: Any) -> Points:
    values = values.split(":") if isinstance(values, str) else values
    if not (isinstance(values, list | tuple) and values):
        raise DistillError(f"The schedule of {name} is {values!r}. Give a list of values, or of (share, value) pairs.")
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in values):
        values = [(index / max(len(values) - 1, 1), each) for index, each in enumerate(values)]
    shares = [number(f"A share in the schedule of {name}", share, "from 0 to 1", high=1) for share, _ in values]
    if shares != sorted(shares):
        raise DistillError(f"The schedule of {name} has the shares {shares}. Put them in rising order.")
    return [(share, setting(name, each)) for share, (_, each) in zip(shares, values)]


def _mapping(name: str, value: Any, example: str) -> Mapping[str, Any]:
    try:
        if not isinstance(value, str):
            return dict(value or {})
        if value.lstrip().startswith("{"):
            return json.loads(value)
        return {key.strip(): each for key, each in (entry.split("=") for entry in value.split(","))}
    except (TypeError, ValueError) as error:
        raise DistillError(f"{name} is {value!r}. Give a dict, or as a flag {example}.") from error

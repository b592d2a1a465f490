"""The settings of distillation, each declared once: as a field, a flag and a key of a config file."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from hf_distill.errors import DistillError


def option(default: Any, description: str, **parser_options: Any) -> Any:
    """A dataclass field with the help text that `HfArgumentParser` shows for its flag."""
    return field(default=default, metadata={"help": description, **parser_options})


@dataclass
class DistillationArguments(TrainingArguments):
    """`TrainingArguments` and the settings of `alpha * soft + (1 - alpha) * hard + hidden_weight * hidden`."""

    temperature: float = option(4.0, "Softens both models' probabilities in the soft term.")
    alpha: float = option(0.7, "Weight of the teacher's soft labels; the hard labels get 1 - alpha.")
    hidden_weight: float = option(0.0, "Weight of the MSE between the mapped hidden states.")
    # HfArgumentParser reads a flag as the second member of its union, here as text.
    layer_map: list[tuple[int, int]] | str | None = option(
        "uniform",
        "Layers that the hidden term compares: 'uniform', 'last', or (student, teacher) pairs, as a flag 1:4,2:8. "
        "0 is the embedding output.",
    )
    class_weights: list[float] | str | None = option(
        None, "Weights of the classes in the hard term: 'balanced', or one for each class, as a flag 1,5,2."
    )
    teacher_weights: list[float] | None = option(None, "One weight for each teacher. Default: equal.")
    teacher_cache: str = option(
        "auto", "'on' stores the teacher's outputs; 'auto' too, until inputs prove not to repeat; 'off' never."
    )
    teacher_cache_dir: str | None = option(None, "The cache's folder. Default: teacher_cache in output_dir.")
    teacher_cache_max_gb: float = option(16.0, "Cap on the cache's whole folder.")
    text_column: str | None = option(None, "Column of the texts, where that is ambiguous.")
    text_pair_column: str | None = option(None, "Column of the second text of each pair.")
    max_length: int | None = option(None, "Tokens kept of each text that we tokenize. Default: the model's limit.")

    def __post_init__(self) -> None:
        self.temperature = _number("temperature", self.temperature, "above 0, such as 4", low=math.ulp(0))
        self.alpha = _number("alpha", self.alpha, "from 0 (labels only) to 1 (teacher only)", high=1)
        self.hidden_weight = _number("hidden_weight", self.hidden_weight, "of 0 or more")
        self.teacher_cache_max_gb = _number("teacher_cache_max_gb", self.teacher_cache_max_gb, "of 0 or more")
        self.layer_map = _layer_map(self.layer_map)
        if self.class_weights not in (None, "balanced"):
            given = self.class_weights.split(",") if isinstance(self.class_weights, str) else self.class_weights or []
            self.class_weights = [
                _number("class_weights", each, "of 0 or more for each class, or 'balanced'") for each in given
            ]
        if self.teacher_weights is not None:
            self.teacher_weights = [_number("teacher_weights", each, "of 0 or more") for each in self.teacher_weights]
        if self.teacher_cache not in ("auto", "on", "off"):
            raise DistillError(f"teacher_cache is {self.teacher_cache!r}. Use 'auto', 'on' or 'off'.")
        if self.max_length is not None and self.max_length < 4:
            raise DistillError(f"max_length is {self.max_length}, which leaves no room for text. Use 4 or more.")
        if self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise DistillError(
                "This hub_strategy would upload checkpoints, and only the student's own files are ever pushed. "
                "Use 'every_save' or 'end'."
            )
        super().__post_init__()


def _number(name: str, value: Any, allowed: str, low: float = 0, high: float = math.inf) -> float:
    """Always a float: a hyperparameter search casts each trial's value to the type that it finds."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high):
        raise DistillError(f"{name} is {value!r}. Use a number {allowed}.")
    return number


def _layer_map(value: Any) -> str | list[tuple[int, int]]:
    if value in ("uniform", "last"):
        return str(value)
    pairs = value
    if isinstance(value, str):
        pairs = [tuple(map(int, pair)) for pair in re.findall(r"(-?\d+)\s*[:,]\s*(-?\d+)", value)]
        if 2 * len(pairs) != len(re.findall(r"\w+", value)):
            pairs = []
    if not (isinstance(pairs, list | tuple) and pairs and all(map(_is_layer_pair, pairs))):
        raise DistillError(
            f"layer_map is {value!r}. Use 'uniform', 'last', or (student, teacher) pairs of layer numbers, "
            "such as [(1, 4), (2, 8)] or 1:4,2:8."
        )
    return [(student, teacher) for student, teacher in pairs]


def _is_layer_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(layer, int) for layer in pair)

"""Loading a job's models and its metric."""

import copy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from torch import nn

from hf_distill.classes import class_names
from hf_distill.console import say
from hf_distill.errors import DistillError, first_line, listed
from hf_distill.models import can_serve, load_model, load_tokenizer, untrained_weights
from hf_distill.tasks import DEFAULT_TASK, task_of


@dataclass
class Loaded:
    model: Any
    tokenizer: Any
    trained: bool
    """Whether its head came with it."""

    @property
    def classes(self) -> list[str] | None:
        return class_names(self.model) if self.trained else None


def load(source: Any, tokenizer: Any, fallback: Any, role: str) -> Loaded:
    model = load_model(source, DEFAULT_TASK.model_class)
    task_of(model, role)
    if not hasattr(model, "save_pretrained"):
        raise DistillError(f"The {role} is a {type(model).__name__}. `distill()` takes transformers models.")
    if tokenizer is None:
        tokenizer = load_tokenizer(model)
    if tokenizer is None and fallback is not None and model.config.vocab_size >= len(fallback):
        say("The student has no tokenizer of its own, and uses the teacher's.")
        tokenizer = fallback
    if not can_serve(tokenizer):
        raise DistillError(
            f"The {role} comes with no fast tokenizer that has a padding token. Save one in its folder, "
            f"or pass {role}_tokenizer to `distill()`."
        )
    trained = not untrained_weights(model)
    return Loaded(copy.deepcopy(model) if isinstance(source, nn.Module) else model, tokenizer, trained)


def load_metric(metric: Any, classes: int, criterion: str | None = None) -> Any:
    """The user's metric, tried out now so that it cannot fail after the training."""
    logits, labels = np.eye(classes), np.arange(classes)
    criteria = ["loss", *DEFAULT_TASK.metrics(logits, labels)]
    if criterion is not None and criterion.removeprefix("eval_") not in criteria:
        raise DistillError(f"metric_for_best_model is {criterion!r}. Use one of {listed(criteria)}.")
    try:
        loaded = import_module("evaluate").load(metric) if isinstance(metric, str) else metric
        DEFAULT_TASK.metrics(logits, labels, loaded)
    except Exception as error:  # a metric is the user's code, and may raise anything
        raise DistillError(
            f"The metric {getattr(metric, 'name', metric)!r} cannot score {classes} classes: {first_line(error)} "
            "A name needs `pip install evaluate`, and the Hub or a local script. Accuracy and macro-F1 need neither."
        ) from error
    return loaded

"""A student cut from the teacher's own layers."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.models import ModelSource
from hf_distill.sentences import HEAD
from hf_distill.students.narrow import narrow_config, narrowed
from hf_distill.tasks import task_of
from hf_distill.tasks.base import Task


def make_student(
    teacher: ModelSource,
    num_layers: int | None = None,
    *,
    hidden_size: int | None = None,
    num_heads: int | None = None,
    intermediate_size: int | None = None,
    sample: Mapping[str, Any] | None = None,
    dropout: float | None = None,
) -> Any:
    """A smaller copy of the teacher, of the same stock architecture and in fp32. The teacher is left as it is.

    Args:
        teacher: A model, a Hub id or a folder.
        num_layers: The layers to keep, spread evenly from the first to the last, which the head reads. Default: all.
        hidden_size: A smaller width, onto which the weights are projected.
        num_heads: Default: as many of the teacher's heads as fit that width.
        intermediate_size: The feed-forward layer's width. Default: in the teacher's ratio to the width.
        sample: A padded batch of some hundred typical texts, by which the projection is chosen. Default: random tokens.
        dropout: Replaces every dropout rate of the teacher's config.
    """
    task = task_of([Head.of(teacher)], role="teacher")
    model = task.load(teacher)
    num_layers = getattr(getattr(model, "config", None), "num_hidden_layers", 1) if num_layers is None else num_layers
    check_depth(num_layers, model)
    student = _with_layers(model, _spread(num_layers, _layer_kinds(model.config)), task, dropout)
    if (hidden_size, num_heads, intermediate_size) != (None, None, None):
        student = narrowed(student, narrow_config(student, hidden_size, num_heads, intermediate_size), task, sample)
    return student.train(model.training)


def _with_layers(model: Any, kept: Sequence[int], task: Task, dropout: float | None) -> Any:
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = len(kept)
    config.dtype = torch.float32
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: len(kept)]
    if dropout is not None:
        rates = [name for name, value in config.to_dict().items() if "dropout" in name and isinstance(value, float)]
        config.update(dict.fromkeys(rates, float(dropout)))
    with torch.random.fork_rng(devices=[]):
        student = task.rebuild(model, config)

    stacks = [
        re.escape(name)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers and HEAD not in name
    ]
    in_a_layer = re.compile(rf"^({'|'.join(stacks)})\.(\d+)\.")
    weights = model.state_dict()
    sources = {name: in_a_layer.sub(lambda m: f"{m[1]}.{kept[int(m[2])]}.", name) for name in student.state_dict()}
    student.load_state_dict({name: weights[source] for name, source in sources.items()})
    return student


def can_cut(model: Any) -> bool:
    config = getattr(model, "config", None)
    return hasattr(config, "num_hidden_layers") and not hasattr(config, "depths")


def check_depth(num_layers: int, model: Any) -> None:
    if not can_cut(model):
        raise DistillError(f"A {type(model).__name__} is no stack of like layers to cut from. Name a smaller student.")
    config = model.config
    if not isinstance(num_layers, int) or not 1 <= num_layers <= config.num_hidden_layers:
        raise DistillError(
            f"Cannot cut {num_layers!r} layers from a model that has {config.num_hidden_layers}. "
            f"Ask for 1 to {config.num_hidden_layers}."
        )


def _layer_kinds(config: Any) -> Sequence[object]:
    """ModernBERT alternates global and local attention by position, so a layer can only take a place of its kind."""
    period = getattr(config, "global_attn_every_n_layers", 1)
    return getattr(config, "layer_types", None) or [layer % period == 0 for layer in range(config.num_hidden_layers)]


def _spread(count: int, kinds: Sequence[object]) -> list[int]:
    """For each of the student's layers, the teacher's layer of the same kind that is nearest to an even spacing."""
    kept: list[int] = []
    end = len(kinds)
    for place in reversed(range(count)):
        ideal = place * (len(kinds) - 1) // max(count - 1, 1)
        end = min((abs(layer - ideal), layer) for layer in range(place, end) if kinds[layer] == kinds[place])[1]
        kept.append(end)
    return kept[::-1]

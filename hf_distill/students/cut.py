"""A student cut from the teacher's own layers."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hf_distill.depths import can_cut, depth, depth_setting, layer_stacks, recurrent_layers
from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.models import ModelSource
from hf_distill.sentences import HEAD
from hf_distill.students.narrow import narrow_config, narrowed
from hf_distill.tasks import task_of
from hf_distill.tasks.base import Task

DROPOUT, BY_LAYER = re.compile("dropout|pdrop"), re.compile("layer|attention_window")


def make_student(
    teacher: ModelSource,
    num_layers: int | None = None,
    *,
    num_encoder_layers: int | None = None,
    hidden_size: int | None = None,
    num_heads: int | None = None,
    intermediate_size: int | None = None,
    sample: Mapping[str, Any] | None = None,
    dropout: float | None = None,
    first_layers: bool = False,
) -> Any:
    """A smaller copy of the teacher, of the same stock architecture and in fp32. The teacher is left as it is.

    Args:
        teacher: A model, a Hub id or a folder.
        num_layers: The layers to keep, spread evenly from the first to the last, which the head reads. Default: all.
            Of an encoder-decoder these are the decoder's.
        num_encoder_layers: The same for its encoder.
        hidden_size: A smaller width, onto which the weights are projected.
        num_heads: Default: as many of the teacher's heads as fit that width.
        intermediate_size: The feed-forward layer's width. Default: in the teacher's ratio to the width.
        sample: A padded batch of some hundred typical texts, by which the projection is chosen. Default: random tokens.
        dropout: Replaces every dropout rate of the teacher's config.
        first_layers: Keep the first `num_layers`, and do not spread them.
    """
    task = task_of([Head.of(teacher)], role="teacher")
    model = task.load(teacher)
    num_layers = depth(model) if num_layers is None else num_layers
    check_depth(num_layers, model, num_encoder_layers)
    kept, of_encoder = list(range(num_layers)) if first_layers else _spread(num_layers, _layer_kinds(model)), None
    if model.config.is_encoder_decoder:
        layers = model.config.num_hidden_layers
        of_encoder = _spread(num_encoder_layers or layers, [None] * layers)
    student = _with_layers(model, kept, of_encoder, task, dropout)
    if (hidden_size, num_heads, intermediate_size) != (None, None, None):
        student = narrowed(student, narrow_config(student, hidden_size, num_heads, intermediate_size), task, sample)
    return student.train(model.training)


def _with_layers(
    model: Any, kept: Sequence[int], of_encoder: Sequence[int] | None, task: Task, dropout: float | None
) -> Any:
    config = copy.deepcopy(model.config)
    config.update({name: values[: len(kept)] for name, values in _by_layer(model).items()})
    if hasattr(config, "attention_types"):  # GPT-Neo builds its list of layers from this one when it is loaded
        config.attention_types = [[config.attention_layers, 1]]
    config.update({depth_setting(config): len(kept), "dtype": torch.float32})
    if of_encoder is not None:
        config.update(
            {name: len(of_encoder) for name in ("num_hidden_layers", "encoder_layers") if hasattr(config, name)}
        )
    if dropout is not None:
        rates = [name for name, value in config.to_dict().items() if DROPOUT.search(name) and isinstance(value, float)]
        config.update(dict.fromkeys(rates, float(dropout)))
    with torch.random.fork_rng(devices=[]):
        student = task.rebuild(model, config)

    stacks = {
        name: of_encoder if of_encoder and "encoder" in name.split(".") else kept
        for name in layer_stacks(model)
        if HEAD not in name
    }
    in_a_layer = re.compile(rf"^({'|'.join(map(re.escape, stacks))})\.(\d+)\.")
    weights = model.state_dict()
    sources = {n: in_a_layer.sub(lambda m: f"{m[1]}.{stacks[m[1]][int(m[2])]}.", n) for n in student.state_dict()}
    student.load_state_dict({name: weights[source] for name, source in sources.items()})
    return student


def check_depth(num_layers: int, model: Any, num_encoder_layers: int | None = None) -> None:
    if not can_cut(model):
        raise DistillError(f"A {type(model).__name__} is no stack of like layers to cut from. Name a smaller student.")
    asked = [(num_layers, depth(model))]
    if num_encoder_layers is not None:
        if not model.config.is_encoder_decoder:
            raise DistillError(f"A {type(model).__name__} has one stack of layers. Ask for no encoder layers apart.")
        asked.append((num_encoder_layers, model.config.num_hidden_layers))
    for count, most in asked:
        if not isinstance(count, int) or not 1 <= count <= most:
            raise DistillError(f"Cannot cut {count!r} layers from a model that has {most}. Ask for 1 to {most}.")
    if False in (recurrent := recurrent_layers(model)) and num_layers <= (first := recurrent.index(False)):
        raise DistillError(f"This model cannot write without a layer of attention. Keep {first + 1} layers or more.")


def _by_layer(model: Any) -> dict[str, list[Any]]:
    """The settings that have a value for each layer."""
    lists = {name: values for name, values in model.config.to_dict().items() if isinstance(values, list)}
    return {name: values for name, values in lists.items() if BY_LAYER.search(name) and len(values) == depth(model)}


def _layer_kinds(model: Any) -> Sequence[object]:
    """Some models alternate global and local attention by position, so a layer can only take a place of its kind."""
    period = getattr(model.config, "global_attn_every_n_layers", 1)
    return list(zip([layer % period == 0 for layer in range(depth(model))], *_by_layer(model).values()))


def _spread(count: int, kinds: Sequence[object]) -> list[int]:
    """For each of the student's layers, the teacher's layer of the same kind that is nearest to an even spacing."""
    kept: list[int] = []
    end = len(kinds)
    for place in reversed(range(count)):
        ideal = place * (len(kinds) - 1) // max(count - 1, 1)
        end = min((abs(layer - ideal), layer) for layer in range(place, end) if kinds[layer] == kinds[place])[1]
        kept.append(end)
    return kept[::-1]

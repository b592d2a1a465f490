"""A student cut from the teacher's own layers."""

import copy
from typing import Any

import torch

from hf_distill.errors import DistillError
from hf_distill.models import ModelSource, load_model
from hf_distill.tasks import DEFAULT_TASK


def check_depth(num_layers: int, config: Any) -> None:
    if not isinstance(num_layers, int) or not 1 <= num_layers <= config.num_hidden_layers:
        raise DistillError(
            f"Cannot cut {num_layers!r} layers from a model that has {config.num_hidden_layers}. "
            f"Ask for 1 to {config.num_hidden_layers}."
        )


def make_student(teacher: ModelSource, num_layers: int) -> Any:
    """A copy of the teacher with only its first `num_layers` layers, in fp32. The teacher is left as it is.

    The first layers are kept because each then still reads the very input that it was trained on.
    """
    model = load_model(teacher, DEFAULT_TASK.model_class)
    check_depth(num_layers, model.config)
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = num_layers
    config.dtype = torch.float32
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:num_layers]
    with torch.random.fork_rng(devices=[]):
        student = type(model)(config)
    weights = model.state_dict()
    student.load_state_dict({name: weights[name] for name in student.state_dict()})
    return student.train(model.training)

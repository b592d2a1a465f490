"""The mapped layers of a student and its teachers, and the learned maps between their widths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_distill.errors import DistillError
from hf_distill.features.layer_map import LayerMap, layer_pairs

ATTRIBUTE = "distillation_projectors"


@dataclass(frozen=True)
class Link:
    student_layer: int
    teacher: int
    teacher_layer: int
    weight: float


class Projectors(nn.Module):
    """One projector for each link: linear where the widths differ, the identity elsewhere.

    While attached, they are a submodule of the student and run inside its forward pass. The optimizer, gradient
    clipping, DDP and checkpoints then treat them like any other parameter, with no code of ours.
    """

    def __init__(self, student: Any, teachers: Sequence[Any], weights: Sequence[float], layer_map: LayerMap) -> None:
        super().__init__()
        self.links: list[Link] = []
        self.maps = nn.ModuleList()
        self._hook: Any = None
        depth, width = _shape(student, "student")
        for index, (teacher, weight) in enumerate(zip(teachers, weights, strict=True)):
            teacher_depth, teacher_width = _shape(teacher, "teacher")
            pairs = layer_pairs(layer_map, depth, teacher_depth)
            for student_layer, teacher_layer in pairs:
                self.links.append(Link(student_layer, index, teacher_layer, weight / len(pairs)))
                self.maps.append(nn.Identity() if width == teacher_width else nn.Linear(width, teacher_width))

    def forward(self, hidden_states: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(project(hidden_states[link.student_layer]) for link, project in zip(self.links, self.maps))

    def attach(self, student: nn.Module) -> None:
        if self._hook is None:
            student.add_module(ATTRIBUTE, self)
            self._hook = student.register_forward_hook(_append_projections)

    def detach(self, student: nn.Module) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
            delattr(student, ATTRIBUTE)

    def take_projections(self, outputs: Any) -> tuple[Tensor, ...]:
        """The projection for each link, leaving `outputs` as the student alone would have returned them."""
        states = outputs["hidden_states"]
        if self._hook is None:
            return self.forward(states)
        outputs["hidden_states"] = states[: -len(self.links)]
        return tuple(states[-len(self.links) :])


def _append_projections(student: nn.Module, _inputs: Any, outputs: Any) -> None:
    # They travel in an existing field, because DDP rebuilds the output object and fails on a key that it lacks.
    if (states := outputs.get("hidden_states")) is not None:
        outputs["hidden_states"] = (*states, *student.get_submodule(ATTRIBUTE)(states))


def without_projectors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in weights.items() if ATTRIBUTE not in name.split(".")}


def _shape(model: Any, role: str) -> tuple[int, int]:
    if not hasattr(model, "config"):
        raise DistillError(
            f"The {role} has no `config` that gives its depth and width, so its layers cannot be mapped. "
            "Use a transformers model, or set hidden_weight=0."
        )
    return model.config.num_hidden_layers, model.config.hidden_size

"""The mapped features of a student and its teachers, and the learned maps between their widths."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hf_distill.calling import as_outputs
from hf_distill.depths import states_field
from hf_distill.features.capture import Capture, feature_name
from hf_distill.parsing import Feature

ATTRIBUTE = "distillation_projectors"


@dataclass(frozen=True)
class Link:
    student_layer: Feature
    teacher: int
    teacher_layer: Feature
    weight: float
    heads: tuple[int, int]
    """The student's attention heads, and the teacher's."""

    @property
    def is_between_layers(self) -> bool:
        return all(isinstance(layer, int) and layer > 0 for layer in (self.student_layer, self.teacher_layer))


class Projectors(nn.Module):
    """One projector for each link: linear where the widths differ, the identity elsewhere.

    While attached, they are a submodule of the student and run inside its forward pass. The optimizer, gradient
    clipping, DDP and checkpoints then treat them like any other parameter, with no code of ours.
    """

    def __init__(self, links: Sequence[Link], widths: Sequence[tuple[int, int]], capture: Capture) -> None:
        """`widths` has the student's and the teacher's for each link, or nothing if no loss needs a projection."""
        super().__init__()
        self.links, self.capture = links, capture
        self.maps = nn.ModuleList(
            nn.Identity() if ours == theirs else nn.Linear(ours, theirs) for ours, theirs in widths
        )

    def forward(self, outputs: Any) -> tuple[Tensor, ...]:
        """The captured features, and then each link's projection."""
        features = self.capture.features(outputs)
        mapped = (features[feature_name(link.student_layer)] for link in self.links)
        return *features.values(), *(_along_width(project, feature) for project, feature in zip(self.maps, mapped))

    def attach(self, student: nn.Module) -> None:
        _host(student).add_module(ATTRIBUTE, self)

    def detach(self, student: nn.Module) -> None:
        if hasattr(_host(student), ATTRIBUTE):
            delattr(_host(student), ATTRIBUTE)

    @contextmanager
    def running(self, student: nn.Module) -> Iterator[None]:
        """A forward pass inside the block returns the features too, for `take`."""

        def append(_module: nn.Module, _inputs: Any, returned: Any) -> Any:
            # They travel in an existing field, because DDP rebuilds the output object and fails on a key that it lacks.
            outputs = as_outputs(returned)
            field = states_field(outputs)
            outputs[field] = (*(outputs.get(field) or ()), *self(outputs))
            return outputs

        with self.capture.recording(), student.register_forward_hook(append):
            yield

    def take(self, outputs: Any) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        """The features by name and the projections, leaving `outputs` as the student alone would have returned them."""
        names, states = self.capture.names, outputs[field := states_field(outputs)]
        outputs[field], added = states[: -len(names) - len(self.maps)], states[-len(names) - len(self.maps) :]
        return dict(zip(names, added)), added[len(names) :]


def _host(student: nn.Module) -> nn.Module:
    """The student itself, unless it would run the projectors as its last layer."""
    return next(each for each in student.modules() if not isinstance(each, nn.Sequential))


def _along_width(project: nn.Module, feature: Tensor) -> Tensor:
    if isinstance(project, nn.Linear):  # the frozen base of adapters may be in half precision
        feature = feature.to(project.weight.dtype)
    return project(feature.movedim(1, -1)).movedim(-1, 1) if feature.ndim == 4 else project(feature)


def without_projectors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in weights.items() if ATTRIBUTE not in name.split(".")}

"""One or more weighted teachers behind the interface of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from hf_distill.tasks.base import Batch
from hf_distill.teachers.base import Teacher


def of_member(member: int, name: str) -> str:
    """The name of one member's own output. Hidden states are asked for this way, since they cannot be mixed."""
    return f"{member}/{name}"


@dataclass
class Ensemble(Teacher):
    members: Sequence[Teacher]
    weights: Sequence[float]
    mix: Callable[[Sequence[Tensor], Sequence[float]], Tensor]

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        shared = {name for name in names if "/" not in name}
        outputs: dict[str, Tensor] = {}
        for index, member in enumerate(self.members):
            prefix = of_member(index, "")
            if wanted := shared | {name.removeprefix(prefix) for name in names if name.startswith(prefix)}:
                outputs |= {prefix + name: value for name, value in member(batch, frozenset(wanted)).items()}
        for name in shared:
            each = [outputs[of_member(index, name)] for index in range(len(self.members))]
            outputs[name] = each[0] if len(each) == 1 else self.mix(each, self.weights)
        return outputs

    def end_epoch(self) -> None:
        for member in self.members:
            member.end_epoch()

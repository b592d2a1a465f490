"""What the rest of the package needs to know about a task, in four parts. Most of it has a default."""

from hf_distill.tasks.base.judging import Judged
from hf_distill.tasks.base.modelling import Modelled
from hf_distill.tasks.base.reading import Read
from hf_distill.tasks.base.training import Batch, Outputs, Trained, Unit, real_tokens

__all__ = ["Batch", "Outputs", "Task", "Unit", "real_tokens"]


class Task(Read, Trained, Judged, Modelled):
    """A task holds no state. See docs/architecture.md for adding one."""

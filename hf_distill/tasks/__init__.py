"""One file for each task. No other code asks which task it is dealing with."""

from typing import Any

from hf_distill.errors import DistillError
from hf_distill.tasks.base import Task
from hf_distill.tasks.text_classification import TextClassification

TASKS: tuple[Task, ...] = (TextClassification(),)
DEFAULT_TASK = TASKS[0]


def task_of(model: Any, role: str) -> Task:
    """The task that a model's head is built for."""
    for task in TASKS:
        if task.fits(model):
            return task
    config = getattr(model, "config", None)
    raise DistillError(
        f"The {role} is a {type(model).__name__} with num_labels={getattr(config, 'num_labels', None)} and "
        f"problem_type={getattr(config, 'problem_type', None)!r}, a task that hf_distill does not support. "
        f"Use {' or '.join(task.description for task in TASKS)}."
    )

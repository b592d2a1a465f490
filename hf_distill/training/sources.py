"""The teachers that are no given model: the student's own moving average, and a column of soft labels."""

from collections.abc import Sequence
from typing import Any

import datasets

from hf_distill.arguments import DistillationArguments
from hf_distill.data.soft_labels import SoftLabels
from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Task
from hf_distill.teachers.average import MovingAverage
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.stored import StoredTeacher
from hf_distill.teachers.top_tokens import StoredTokens


def check_one_source(has_models: bool, args: DistillationArguments) -> None:
    given = {"a teacher": has_models, "soft_label_column": args.soft_label_column, "teacher_ema": args.teacher_ema}
    if len(chosen := [name for name, value in given.items() if value]) > 1:
        raise DistillError(f"{' and '.join(chosen)} would each teach the student. Keep one of them.")


def moving_average(student: Any, args: Any, is_replaced: bool) -> MovingAverage | None:
    if not args.teacher_ema:
        return None
    if is_replaced:
        raise DistillError("teacher_ema follows one whole student. Drop model_init, or drop it.")
    return MovingAverage(student)


def stored_teacher(student: Any, args: Any, task: Task, dataset: Any, examples: Sequence[Any]) -> Teacher | None:
    """A `Dataset`'s whole column is checked now. Any other is checked batch by batch."""
    if not (column := args.soft_label_column):
        return None
    if task.generates:
        return StoredTokens(task, args.device)
    exclusive = task.soft_labels_sum_to_one()
    if examples and column not in examples[0]:
        raise DistillError(f"The training data has no column {column!r}, only {listed(examples[0])}. Name one of them.")
    if not (classes := task.classes(student)):
        raise DistillError("Soft labels need a student that names its classes. Give it a `config` with `id2label`.")
    labels = SoftLabels(column, classes, exclusive)
    if isinstance(dataset, datasets.Dataset):
        for number, row in enumerate(dataset.with_format(None, [column]), 1):
            try:
                labels.read(row[column])
            except DistillError as error:
                raise DistillError(f"Training row {number}: {error}") from error
    return StoredTeacher(labels, args.device)

"""From what the trainer is given to its task, its loaded models and a few examples to look at."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn
from transformers import set_seed

from hf_distill.classes import class_names, label_maps
from hf_distill.heads import ANY, Head
from hf_distill.models import ModelSource
from hf_distill.tasks import task_named, task_of
from hf_distill.tasks.base import Task

EXAMPLES_INSPECTED = 8


def choose_task(
    name: str | None, student: ModelSource | None, teachers: Sequence[Any], examples: Sequence[Any]
) -> Task:
    """A model that is still to be loaded can get another head, if the data does not suit its own."""
    if name is not None:
        return task_named(name)
    deciding = [student, *teachers] if isinstance(student, nn.Module) else [*teachers] or [student]
    heads, example = [ANY if model is None else Head.of(model) for model in deciding], examples[0] if examples else {}
    task = task_of(heads, example, "student" if deciding[0] is student else "teacher")
    if task.learns_without_labels and not task.suits_example(example) and not isinstance(deciding[0], nn.Module):
        return task_of([replace(ANY, main_input=heads[0].main_input)], example)
    return task


def load_student(source: ModelSource, task: Task, teachers: Sequence[Any], seed: int) -> Any:
    """One that is stored without the task's head gets one with the teacher's outputs."""
    if isinstance(source, nn.Module):
        return task.load(source)
    set_seed(seed)  # the Trainer seeds too late for a head that loading initialises
    outputs = class_names(teachers[0]) if teachers and (task.has_classes or task.fixed_outputs) else task.fixed_outputs
    return task.load(source, **label_maps(outputs) if outputs and Head.of(source).kind != task.head else {})


def first_examples(dataset: Any) -> list[Any]:
    if dataset is None:
        return []
    if hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset):
        examples = [dataset[index] for index in range(min(len(dataset), EXAMPLES_INSPECTED))]
    else:
        examples = list(islice(dataset, EXAMPLES_INSPECTED))
    return [example for example in examples if isinstance(example, Mapping)]


def first_student(model_init: Any) -> Any:
    """As the Trainer calls it outside a search: with None for the trial, if it takes one."""
    return model_init and model_init(*[None] * len(inspect.signature(model_init).parameters))

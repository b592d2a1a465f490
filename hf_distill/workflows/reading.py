"""Reading a job's data, finding its task, and matching its labels to the models' classes."""

import textwrap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.classes import are_placeholders, class_order, label_maps
from hf_distill.console import say
from hf_distill.data.corpus import NO_LABEL_COLUMN, Corpus, Named, in_order, read_corpus
from hf_distill.data.labels import Classes, check_positions, resolve_classes
from hf_distill.data.rows import Rows
from hf_distill.data.sources import find_tables
from hf_distill.data.table import ReadOptions
from hf_distill.errors import DistillError, listed
from hf_distill.heads import Head
from hf_distill.judging import Judge
from hf_distill.tasks import task_for_data, task_named
from hf_distill.tasks.base import Task
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.settings import JobSettings

ROWS_CHECKED, CHARACTERS_CHECKED = 300, 60_000


def read_data(settings: JobSettings, given: Mapping[str, Any], scratch: Path, needed: str) -> tuple[Task, Corpus]:
    """`given` may name the `task`, the `text_column` and the `text_pair_column`."""
    task = task_named(given["task"]) if given.get("task") else None
    named = Named(given.get("text_column"), given.get("text_pair_column"), settings.label_column)
    tables, ignored = find_tables(
        settings.data, settings.dataset_config, ReadOptions(settings.encoding, settings.sheet), needed
    )
    if task is None:
        every = in_order(tables, needed)
        task = task_for_data(Head.of(settings.teacher), every, named)  # type: ignore[arg-type]
        say(f"The task is {task.name}, going by the teacher and the data. --task names another.")
    if settings.ood_data is not None and not task.has_confidence:
        raise DistillError(f"ood_data compares confidences, which the task {task.name} has none of. Drop it.")
    corpus = read_corpus(tables, task, scratch, named, needed)
    say(corpus.summary())
    if ignored:
        say(f"Ignored {listed(ignored)}: a split is named train, validation or test.")
    return task, corpus


def read_unfamiliar(settings: JobSettings, task: Task, corpus: Corpus, scratch: Path) -> Rows | None:
    """The out-of-distribution inputs: from the data's own columns where the file has those."""
    if settings.ood_data is None:
        return None
    tables, _ = find_tables(settings.ood_data, None, ReadOptions(settings.encoding), "test")
    text, pair = (*corpus.columns.texts, None)[:2] if corpus.columns.are_in(tables["test"][0]) else (None, None)
    other = read_corpus(tables, task, scratch, Named(text, pair, NO_LABEL_COLUMN), "test")
    if len(other.columns.texts) != len(corpus.columns.texts):
        raise DistillError(
            f"The data has {corpus.columns}, and ood_data {other.columns}. Give it the same text columns."
        )
    say(f"Out of distribution: {other.summary()}")
    return other.splits["test"]


def describe_labels(split: str, rows: Rows, classes: Classes) -> str:
    unlabelled = len(rows) - rows.labelled.sum()
    if rows.labels.dtype == object or not classes.numbers:
        return f"{split} rows: {len(rows) - unlabelled:,} with labels, {unlabelled:,} without."
    counts = np.bincount(rows.labels[rows.labelled], minlength=len(classes.names))
    sizes = ", ".join(f"{name} {count:,}" for name, count in zip(classes.names, counts))
    rest = f"; {unlabelled:,} without a label" if unlabelled else ""
    return f"{split} rows by class: {textwrap.shorten(sizes, 400)}{rest}."


def check_gates(settings: JobSettings, test: Rows) -> None:
    if settings.max_drop is not None and not test.labelled.any():
        raise DistillError(
            "--max_drop limits the loss of accuracy, and the test rows have no labels. Add some, or drop it."
        )


def match_labels(
    settings: JobSettings,
    corpus: Corpus,
    teacher: Loaded,
    student: Loaded | None,
    device: torch.device,
    max_length: int | None,
) -> tuple[Classes, Mapping[str, Rows]]:
    """The classes, and the splits with their labels in the models' terms."""
    task = teacher.task
    if task.has_classes:
        return _match_classes(settings, corpus, teacher, student, device, max_length)
    if settings.class_names:
        raise DistillError(f"The task {task.name} has no classes. Drop --class_names.")

    def outputs(inputs: list[Any]) -> Any:
        teacher.model.to(device)
        return teacher.predictor([], max_length).outputs(inputs)

    names = list(task.fixed_outputs)
    return Classes(names, {}, names, False), task.in_teachers_units(corpus.splits, outputs if teacher.trained else None)


def _match_classes(
    settings: JobSettings,
    corpus: Corpus,
    teacher: Loaded,
    student: Loaded | None,
    device: torch.device,
    max_length: int | None,
) -> tuple[Classes, Mapping[str, Rows]]:
    """A trained teacher's placeholders get their names."""
    if settings.class_names and teacher.classes and not are_placeholders(teacher.classes):
        raise DistillError(f"The teacher names its classes already ({listed(teacher.classes)}). Drop --class_names.")
    # A teacher can only learn the classes of its training rows, so a label seen elsewhere alone is a mistake.
    in_training = None if teacher.trained else corpus.label_counts("train")
    declared, of_student = settings.class_names or corpus.class_names, student.classes if student else None
    classes = resolve_classes(corpus.label_counts(), declared, teacher.classes, of_student, in_training)
    teacher.task.check_classes(classes.names)
    for merge in classes.merges():
        say(f"Read the labels {merge}.")
    renumbered = partial(teacher.task.renumbered, numbers=[classes.numbers[each] for each in corpus.spellings])
    splits = {name: rows.relabelled(renumbered) for name, rows in corpus.splits.items()}
    outputs = teacher.classes or []
    if teacher.trained:
        teacher.model.config.update(label_maps(classes.of_teacher))
    if classes.by_position:
        teacher.model.to(device)
        judge = Judge(teacher.task, teacher.predictor(classes.names, max_length), classes.names)
        _check_positions(judge, outputs, classes, splits["train" if "train" in splits else "test"])
    return classes, splits


def _check_positions(teacher: Judge, outputs: list[str], classes: Classes, rows: Rows) -> None:
    order = class_order(classes.names, classes.of_teacher) or list(range(len(outputs)))
    spelling = {number: label for label, number in classes.numbers.items()}
    labels = [spelling.get(number, name) for number, name in enumerate(classes.names)]
    pairs = ", ".join(f"{label} = {outputs[output]}" for label, output in zip(labels, order))
    say(f"Labels are matched to the teacher's classes by position: {pairs}.")
    if len(sample := rows[rows.labelled].sample(ROWS_CHECKED, CHARACTERS_CHECKED)):
        answers = teacher.answers(teacher.outputs(sample.inputs(), sample.gold()))
        if matched := [pair for each in zip(answers, sample.gold()) for pair in teacher.task.matched(*each)]:
            predicted, gold = np.array(matched).T
            check_positions(predicted, gold, labels)
            say(f"Matched so, the teacher gets {np.mean(predicted == gold):.0%} of {len(gold)} labels right.")

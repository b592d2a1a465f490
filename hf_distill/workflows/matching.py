"""Matching the labels of a job's data to its models' classes."""

import copy
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_distill.classes import are_placeholders, class_order, label_maps
from hf_distill.console import progress, say
from hf_distill.data.corpus import Corpus
from hf_distill.data.labels import RENAME, Classes, check_positions, resolve_classes
from hf_distill.data.rows import Rows
from hf_distill.data.sources import SPLITS
from hf_distill.errors import DistillError, listed
from hf_distill.exchanges import Exchange
from hf_distill.judging import Judge
from hf_distill.tasks.base import Task
from hf_distill.teachers.placing import device_for_scoring
from hf_distill.teachers.retokenizing import same_tokens
from hf_distill.teachers.writer import Writer
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.settings import JobSettings

PROMPTS_AT_A_TIME = 256


def describe_labels(split: str, rows: Rows, classes: Classes) -> str:
    unlabelled = len(rows) - rows.labelled.sum()
    if rows.labels.dtype == object or not classes.numbers:
        return f"{split} rows: {len(rows) - unlabelled:,} with labels, {unlabelled:,} without."
    counts = np.bincount(rows.labels[rows.labelled], minlength=len(classes.names))
    sizes = ", ".join(f"{name} {count:,}" for name, count in zip(classes.names, counts))
    rest = f"; {unlabelled:,} without a label" if unlabelled else ""
    return f"{split} rows by class: {textwrap.shorten(sizes, 400)}{rest}."


def match_labels(
    settings: JobSettings,
    task: Task,
    corpus: Corpus,
    models: Mapping[str, Loaded],
    device: torch.device,
    max_length: int | None,
) -> tuple[Classes, Mapping[str, Rows]]:
    """The classes, and the splits with their labels in the terms of the "teacher" and the "student", where given."""
    teacher = models.get("teacher")
    trained = teacher if teacher and teacher.trained else None

    def running(names: list[str]) -> Any:
        models["teacher"].model.to(device)
        return models["teacher"].predictor(names, max_length)

    if not task.has_classes:
        if settings.class_names:
            raise DistillError(f"The task {task.name} has no classes. Drop --class_names.")
        names, outputs = list(task.fixed_outputs), lambda inputs: running([]).outputs(inputs)
        return Classes(names, {}, names, False), task.in_teachers_units(corpus.splits, outputs if trained else None)

    taught = list(corpus.soft_labels.classes) if corpus.soft_labels else trained.classes if trained else None
    classes = _resolved(settings, corpus, taught, models.get("student"))
    task.check_classes(classes.names)
    renumbered = partial(task.renumbered, numbers=[classes.numbers[each] for each in corpus.spellings])
    splits = {name: rows.relabelled(renumbered) for name, rows in corpus.splits.items()}
    if corpus.soft_labels and (order := class_order(classes.names, taught)):
        splits = {name: replace(rows, soft=np.asarray(rows.soft)[:, order]) for name, rows in splits.items()}
    if trained:  # its placeholders get their names
        trained.model.config.update(label_maps(classes.of_teacher))
    if classes.by_position:
        rows = first_labelled(splits[name] for name in SPLITS if name in splits)
        places = class_order(classes.names, classes.of_teacher) or range(len(classes.names))
        matched = _matched(task, partial(running, classes.names), rows, classes)
        _check_positions("the teacher", [(taught or [])[each] for each in places], classes, matched)
    return classes, splits


def first_labelled(splits: Iterable[Rows]) -> Rows:
    """Or else the first."""
    return max(splits, key=lambda rows: rows.labelled.any())


def match_other_teacher(number: int, teacher: Loaded, first: Loaded, classes: Classes, rows: Rows, args: Any) -> None:
    """One that does not name its classes must have them in the run's order, and scores must share one scale."""
    outputs = teacher.classes

    def scores(each: Loaded, inputs: Any) -> Any:
        each.model.to(device_for_scoring(args))
        return each.predictor(classes.names, args.max_length).outputs(inputs)

    known = partial(scores, first) if first.trained else None
    teacher.task.check_mixable(rows, known, partial(scores, teacher), f"teacher {number}")
    if classes.numbers and outputs and are_placeholders(outputs):
        teacher.model.to(device_for_scoring(args))
        matched = _matched(teacher.task, partial(teacher.predictor, classes.names, args.max_length), rows, classes)
        advice = f"That is teacher {number}: name its classes in the `id2label` of its config."
        _check_positions(f"teacher {number}", outputs, classes, matched, advice)


def check_gates(settings: JobSettings, test: Rows, models: Mapping[str, Loaded]) -> None:
    if settings.max_drop is None:
        return
    if not test.labelled.any():
        raise DistillError(
            "--max_drop limits the loss of accuracy, and the test rows have no labels. Add some, or drop it."
        )
    if count_other_tokens(models) and models["student"].task.main_metric_counts_tokens:
        raise DistillError(
            "--max_drop limits the loss of accuracy on tokens, and the student has other tokens than the teacher. "
            "Drop it, and compare their bits per byte in the report."
        )


def count_other_tokens(models: Mapping[str, Loaded]) -> bool:
    """Whether the "teacher" and the "student" are scored on tokens, each on its own."""
    teacher, student = models.get("teacher"), models.get("student")
    if not (teacher and student and student.task.shares_tokens):
        return False
    return not same_tokens(student.processor, teacher.processor, may_have_more=True)


def with_completions(rows: Rows, teacher: Loaded, args: Any) -> Rows:
    """Prompts alone give nothing to score, so the models are compared on what the teacher writes."""
    greedy = copy.copy(args)
    greedy.sampling_temperature = 0.0
    writer = Writer(teacher.predictor([], args.max_length), greedy)
    chunks = ([Exchange(*each) for each in chunk.inputs()] for chunk in rows.chunks(PROMPTS_AT_A_TIME))
    written = (each for chunk in progress("Completing prompts", list(chunks)) for each in writer.complete(chunk, True))
    return rows.rewritten(((tuple(each), None) for each in written), teacher.task.identity)


def _resolved(settings: JobSettings, corpus: Corpus, taught: list[str] | None, student: Loaded | None) -> Classes:
    if taught and settings.class_names not in (None, taught) and not are_placeholders(taught):
        raise DistillError(f"The teacher names its classes already ({listed(taught)}). Drop --class_names.")
    # A model can only learn the classes of its training rows, so a label seen elsewhere alone is a mistake.
    in_training = None if taught else corpus.label_counts("train")
    declared, of_student = settings.class_names or corpus.class_names, student.classes if student else None
    classes = resolve_classes(corpus.label_counts(), declared, taught, of_student, in_training)
    if 1 < len(corpus.label_columns) < len(classes.names):  # a column for each label, as multi-label may have
        raise DistillError(
            f"The data has a column for {len(corpus.label_columns)} of the {len(classes.names)} classes "
            f"({listed(classes.names)}), and the others would count as never applying. Add their columns, learn from "
            "the teacher alone with --label_column none, or name a pretrained teacher to fine-tune on yours."
        )
    for merge in classes.merges():
        say(f"Read the labels {merge}.")
    return classes


def _matched(task: Task, predictor: Callable[[], Any], rows: Rows, classes: Classes) -> list[tuple[int, int]]:
    """Some of a teacher's answers, each with its gold label."""
    sample = rows[rows.labelled if rows.soft is None else rows.labelled & ~np.isnan(rows.soft[:, 0])].glimpse()
    if sample.soft is None:
        judge = Judge(task, predictor(), classes.names)
        answers = judge.answers(judge.outputs(sample.inputs(), sample.gold())) if len(sample) else []
    else:
        answers = list(map(task.likeliest, sample.soft))
    return [pair for each in zip(answers, sample.gold()) for pair in task.matched(*each)]


def _check_positions(
    who: str, outputs: list[str], classes: Classes, matched: list[tuple[int, int]], advice: str = RENAME
) -> None:
    """`outputs` are a teacher's, in the order of the classes."""
    spelling = {number: label for label, number in classes.numbers.items()}
    labels = [spelling.get(number, name) for number, name in enumerate(classes.names)]
    pairs = ", ".join(f"{label} = {output}" for label, output in zip(labels, outputs))
    say(f"Labels are matched to {who}'s classes by position: {pairs}.")
    if matched:
        predicted, gold = np.array(matched).T
        check_positions(predicted, gold, labels, advice)
        say(f"Matched so, {who} gets {np.mean(predicted == gold):.0%} of {len(gold)} labels right.")

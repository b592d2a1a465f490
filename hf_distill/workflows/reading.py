"""Reading a job's data, and finding its task."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_distill.console import say
from hf_distill.data.columns import cells, matching_column, named_column
from hf_distill.data.corpus import NO_LABEL_COLUMN, Corpus, Named, in_order, read_corpus
from hf_distill.data.rows import Rows
from hf_distill.data.soft_labels import COLUMN, SoftLabels, soft_classes
from hf_distill.data.sources import find_tables
from hf_distill.data.table import ReadOptions, Table
from hf_distill.data.token_labels import is_cell
from hf_distill.errors import DistillError, listed
from hf_distill.heads import ANY, Head
from hf_distill.ngrams import NGRAMS
from hf_distill.tasks import task_for_data, task_named, task_of
from hf_distill.tasks.base import Task
from hf_distill.workflows.settings import JobSettings

SHOWN_BY_A_FAIR_START = 0.9
"""The share of all rows whose label is among those of the first rows."""


def read_data(
    settings: JobSettings, teacher: Any, given: Mapping[str, Any], scratch: Path, needed: str
) -> tuple[Task, Corpus]:
    """`given` may name the `task`, the `text_column`, the `text_pair_column` and the `soft_label_column`."""
    task = task_named(given["task"]) if given.get("task") else None
    named = Named(given.get("text_column"), given.get("text_pair_column"), settings.label_column)
    tables, ignored = find_tables(
        settings.data, settings.dataset_config, ReadOptions(settings.encoding, settings.sheet), needed
    )
    every = in_order(tables, needed)
    is_taught = teacher is not None or given.get("teacher_ema")
    soft = _set_soft_labels_apart(every, given.get("soft_label_column"), is_wanted=not is_taught)
    guess = None
    if task is None:
        role, model = ("student", settings.student or "") if teacher is None else ("teacher", teacher)
        head = replace(ANY, main_input="input_ids") if model == NGRAMS else Head.of(model)
        is_of_tokens = bool(soft) and any(map(is_cell, cells(every[0], soft or "")))
        if (
            soft and not is_of_tokens
        ) or settings.hypothesis_template:  # these are classes, whatever the model's own head is for
            task = task_of([replace(head, kind=None, outputs=None)])
        else:
            task = task_for_data(head, every, named)
            guess = partial(_task_for_all_rows, task, head, replace(every[0], rows=iter(every[0].peek())), named)
        say(f"The task is {task.name}, going by the {role} and the data. --task names another.")
    if settings.ood_data is not None and not task.has_confidence:
        raise DistillError(f"ood_data compares confidences, which the task {task.name} has none of. Drop it.")
    stored = None
    if soft and task.generates:
        named = replace(named, soft_label=soft)
    elif soft:
        exclusive = task.soft_labels_sum_to_one()
        stored = SoftLabels(soft, settings.class_names or soft_classes(every[0], soft), exclusive)
    corpus = read_corpus(tables, task, scratch, named, needed, stored)
    if guess and (other := guess(corpus) or task) is not task:
        say(f"Going by all rows, the task is {other.name}.")
        return read_data(settings, teacher, {**given, "task": other.name}, scratch, needed)
    say(corpus.summary())
    if ignored:
        say(f"Ignored {listed(ignored)}: a split is named train, validation or test.")
    return task, corpus


def _task_for_all_rows(task: Task, head: Head, start: Table, named: Named, corpus: Corpus) -> Task | None:
    """A table is first told by its `start`. Where that misleads, it gets a fair draw of plain labels."""
    counts = corpus.label_counts()
    if not counts or corpus.class_names or (column := corpus.label_columns[0]) not in start.columns:
        return None
    if task.is_one_class_for_a_text:  # the start of a sorted file shows few of its labels
        shown = sum(counts[label] for label in {*map(str, cells(start, column))})
        misleads = shown <= SHOWN_BY_A_FAIR_START * counts.total()
    else:
        misleads = task.are_plain_classes(start, corpus.label_columns, corpus.splits.values())
    if not misleads:
        return None
    rows, labels = start.peek(), sorted(counts)
    drawn = random.Random(0).choices(labels, [counts[label] for label in labels], k=len(rows))
    fair = replace(start, rows=({**row, column: label} for row, label in zip(rows, drawn)))
    return task_for_data(head, [fair], named)


def _set_soft_labels_apart(tables: Sequence[Table], name: str | None, is_wanted: bool) -> str | None:
    """Their column, which is then taken for neither the texts nor the gold labels."""
    column = named_column(tables[0], name, "soft_label_column") if name else matching_column(tables[0], COLUMN)
    for table in tables:
        table.columns = [each for each in table.columns if each != column]
    return column if name or is_wanted else None


def read_inputs(setting: str, settings: JobSettings, task: Task, corpus: Corpus, scratch: Path) -> Rows | None:
    """The further inputs that a setting names: from the data's own columns where the file has those."""
    if (source := getattr(settings, setting)) is None:
        return None
    split = "test" if setting == "ood_data" else "train"
    try:
        tables, _ = find_tables(source, None, ReadOptions(settings.encoding), split)
    except DistillError:
        # A subset or a sheet is named for the data, so it applies here only if this source needs one too.
        if not (settings.dataset_config or settings.sheet):
            raise
        tables, _ = find_tables(source, settings.dataset_config, ReadOptions(settings.encoding, settings.sheet), split)
    text, pair = (*corpus.columns.texts, None)[:2] if corpus.columns.are_in(tables[split][0]) else (None, None)
    other = read_corpus({split: tables[split]}, task, scratch, Named(text, pair, NO_LABEL_COLUMN), split)
    if len(other.columns.texts) != len(corpus.columns.texts) and not task.takes_any_texts:
        raise DistillError(
            f"The data has {corpus.columns}, and {setting} {other.columns}. Give it the same text columns."
        )
    say(f"{'Out of distribution' if setting == 'ood_data' else 'Without labels'}: {other.summary()}")
    return other.splits[split]

"""Reading a job's data, and matching its labels to the models' classes."""

import textwrap
from pathlib import Path

import numpy as np
import torch

from hf_distill.classes import are_placeholders, class_order, label_maps
from hf_distill.console import say
from hf_distill.data.corpus import NO_LABEL_COLUMN, Corpus, read_corpus
from hf_distill.data.labels import Classes, check_positions, resolve_classes
from hf_distill.data.rows import Rows
from hf_distill.data.table import ReadOptions
from hf_distill.errors import DistillError, listed
from hf_distill.inference import TorchPredictor
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.settings import JobSettings

ROWS_CHECKED = 300


def read_data(settings: JobSettings, text: str | None, pair: str | None, scratch: Path, needed: str) -> Corpus:
    options = ReadOptions(settings.encoding, settings.sheet)
    corpus = read_corpus(
        settings.data, scratch, text, pair, settings.label_column, settings.dataset_config, options, needed
    )
    say(corpus.summary())
    if corpus.ignored:
        say(f"Ignored {listed(corpus.ignored)}: a split is named train, validation or test.")
    return corpus


def read_unfamiliar(settings: JobSettings, corpus: Corpus, scratch: Path) -> Rows | None:
    """The out-of-distribution texts: from the data's own columns where the file has those."""
    if settings.ood_data is None:
        return None
    options = ReadOptions(settings.encoding)
    other = read_corpus(
        settings.ood_data, scratch, label_column=NO_LABEL_COLUMN, options=options, needed="test", like=corpus.columns
    )
    if len(other.columns.texts) != len(corpus.columns.texts):
        raise DistillError(
            f"The data has {corpus.columns}, and ood_data {other.columns}. Give it the same text columns."
        )
    say(f"Out of distribution: {other.summary()}")
    return other.splits["test"]


def describe_classes(split: str, rows: Rows, classes: Classes) -> str:
    counts = np.bincount(rows.labels[rows.labelled], minlength=len(classes.names))
    sizes = ", ".join(f"{name} {count:,}" for name, count in zip(classes.names, counts))
    unlabelled = f"; {len(rows) - counts.sum():,} without a label" if counts.sum() < len(rows) else ""
    return f"{split} rows by class: {textwrap.shorten(sizes, 400)}{unlabelled}."


def check_gates(settings: JobSettings, test: Rows) -> None:
    if settings.max_drop is not None and not test.labelled.any():
        raise DistillError(
            "--max_drop limits the loss of accuracy, and the test rows have no labels. Add some, or drop it."
        )


def match_classes(
    settings: JobSettings,
    corpus: Corpus,
    teacher: Loaded,
    student: Loaded | None,
    device: torch.device,
    max_length: int | None,
) -> tuple[Classes, dict[str, Rows]]:
    """The classes, and the splits with their labels numbered so. A trained teacher's placeholders get their names."""
    if settings.class_names and teacher.classes and not are_placeholders(teacher.classes):
        raise DistillError(f"The teacher names its classes already ({listed(teacher.classes)}). Drop --class_names.")
    # A teacher can only learn the classes of its training rows, so a label seen elsewhere alone is a mistake.
    in_training = None if teacher.trained else corpus.label_counts("train")
    declared, of_student = settings.class_names or corpus.class_names, student.classes if student else None
    classes = resolve_classes(corpus.label_counts(), declared, teacher.classes, of_student, in_training)
    for merge in classes.merges():
        say(f"Read the labels {merge}.")
    numbers = [classes.numbers[spelling] for spelling in corpus.spellings]
    splits = {name: rows.renumbered(numbers) for name, rows in corpus.splits.items()}
    if classes.by_position:
        predictor = TorchPredictor(teacher.model.to(device), teacher.tokenizer, max_length)
        _check_positions(predictor, teacher.classes or [], classes, splits["train" if "train" in splits else "test"])
    if teacher.trained:
        teacher.model.config.update(label_maps(classes.of_teacher))
    return classes, splits


def _check_positions(teacher: TorchPredictor, outputs: list[str], classes: Classes, rows: Rows) -> None:
    order = class_order(classes.names, classes.of_teacher) or list(range(len(outputs)))
    spelling = {number: label for label, number in classes.numbers.items()}
    labels = [spelling.get(number, name) for number, name in enumerate(classes.names)]
    pairs = ", ".join(f"{label} = {outputs[output]}" for label, output in zip(labels, order))
    say(f"Labels are matched to the teacher's classes by position: {pairs}.")
    if len(sample := rows[rows.labelled].sample(ROWS_CHECKED)):
        predicted = teacher.logits(sample.texts())[:, order].argmax(-1)
        check_positions(predicted, sample.labels, labels)
        say(f"Matched so, the teacher gets {np.mean(predicted == sample.labels):.0%} of {len(sample)} rows right.")

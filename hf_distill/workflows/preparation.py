"""Reading a run's data and models, and refusing what cannot work before anything is trained."""

import copy
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from datasets import Dataset
from torch import nn
from transformers import set_seed

from hf_distill.arguments import DistillationArguments
from hf_distill.classes import are_placeholders, class_names, class_order, label_maps
from hf_distill.console import say
from hf_distill.data.encoding import as_dataset
from hf_distill.data.labels import Classes, check_positions, resolve_classes
from hf_distill.data.sources import Corpus, Example, read_corpus
from hf_distill.data.splits import Splits, complete_splits
from hf_distill.errors import DistillError, first_line, listed
from hf_distill.features.layer_map import layer_pairs
from hf_distill.hub.lineage import describe_data
from hf_distill.inference import TorchPredictor
from hf_distill.models import load_model, load_tokenizer, untrained_weights
from hf_distill.students.cut import check_depth
from hf_distill.tasks import DEFAULT_TASK, task_of
from hf_distill.workflows.run import Run
from hf_distill.workflows.settings import RunSettings

ROWS_CHECKED = 300


@dataclass
class Loaded:
    model: Any
    tokenizer: Any
    trained: bool
    """Whether its head came with it."""

    @property
    def classes(self) -> list[str] | None:
        return class_names(self.model) if self.trained else None


@dataclass
class Job:
    teacher: Loaded
    student: Loaded | None
    """None for a student that is cut from the teacher, once that is trained."""
    classes: Classes
    splits: Splits
    train: Dataset
    validation: Dataset
    data: dict[str, Any]
    """The training data, as `distillation.json` describes it."""


def prepare(run: Run, teacher_tokenizer: Any, student_tokenizer: Any) -> Job:
    settings, args = run.settings, run.args
    set_seed(args.seed)  # loading initialises a head that the checkpoint lacks
    columns = run.training.get("text_column"), run.training.get("text_pair_column"), settings.label_column
    corpus = read_corpus(settings.data, *columns, settings.dataset_config, settings.encoding)
    skipped = f"; skipped {corpus.skipped:,} without text" if corpus.skipped else ""
    say(f"Read {sum(map(len, corpus.splits.values())):,} rows: {corpus.columns}{skipped}.")
    if corpus.ignored:
        say(f"Ignored {listed(corpus.ignored)}: a split is named train, validation or test.")

    teacher = _load(settings.teacher, teacher_tokenizer, None, "teacher")
    student = (
        None if settings.student is None else _load(settings.student, student_tokenizer, teacher.tokenizer, "student")
    )
    if not teacher.trained and not any(row.label is not None for row in corpus.splits["train"]):
        raise DistillError(
            "The teacher has no trained head, and the training rows have no labels to fine-tune it on. "
            "Name the labels with --label_column, or use a fine-tuned teacher."
        )
    _check_layers(settings, args, teacher, student)

    classes = _classes(settings, corpus, teacher, student)
    splits = complete_splits(corpus.splits, classes)
    counts = Counter(classes.number(row.label) for row in splits.train)
    say(f"Rows: {len(splits.train):,} train, {len(splits.validation):,} validation, {len(splits.test):,} test.")
    sizes = ", ".join(f"{name} {counts[number]:,}" for number, name in enumerate(classes.names))
    say(f"Training rows by class: {textwrap.shorten(sizes, 400)}.")
    for note in splits.notes:
        say(note)
    if classes.by_position:
        _check_positions(teacher, classes, splits, args)

    if teacher.trained:
        teacher.model.config.update(label_maps(classes.of_teacher))
    else:
        teacher.model = _with_new_head(teacher.model, classes, args.seed)
    if student is not None and student.classes != classes.names:
        student.model = _with_new_head(student.model, classes, args.seed)
    train, validation = as_dataset(splits.train, classes), as_dataset(splits.validation, classes)
    data = describe_data(train) | {"pairs": len(corpus.columns.texts) == 2}
    return Job(teacher, student, classes, splits, train, validation, data)


def load_metric(metric: Any, classes: int, criterion: str | None) -> Any:
    """The user's metric, tried out now so that it cannot fail after the training."""
    logits, labels = np.eye(classes), np.arange(classes)
    criteria = ["loss", *DEFAULT_TASK.metrics(logits, labels)]
    if criterion is not None and criterion.removeprefix("eval_") not in criteria:
        raise DistillError(f"metric_for_best_model is {criterion!r}. Use one of {listed(criteria)}.")
    try:
        loaded = import_module("evaluate").load(metric) if isinstance(metric, str) else metric
        DEFAULT_TASK.metrics(logits, labels, loaded)
    except Exception as error:  # a metric is the user's code, and may raise anything
        raise DistillError(
            f"The metric {getattr(metric, 'name', metric)!r} cannot score {classes} classes: {first_line(error)} "
            "A name needs `pip install evaluate`, and the Hub or a local script. Accuracy and macro-F1 need neither."
        ) from error
    return loaded


def hidden_mean_square(job: Job, student_layers: int, args: DistillationArguments) -> float:
    """The size of the teacher's hidden states that a student of this depth learns from."""
    pairs = layer_pairs(args.layer_map or "uniform", student_layers, job.teacher.model.config.num_hidden_layers)
    teacher = TorchPredictor(job.teacher.model, job.teacher.tokenizer, args.max_length)
    return teacher.hidden_mean_square(
        [row.text for row in _sample(job.splits.train, 16)], [layer for _, layer in pairs]
    )


def _sample(rows: Sequence[Example], count: int) -> list[Example]:
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]


def _load(source: Any, tokenizer: Any, fallback: Any, role: str) -> Loaded:
    model = load_model(source, DEFAULT_TASK.model_class)
    task_of(model, role)
    if not hasattr(model, "save_pretrained"):
        raise DistillError(f"The {role} is a {type(model).__name__}. `distill()` takes transformers models.")
    if tokenizer is None:
        tokenizer = load_tokenizer(model)
    if tokenizer is None and fallback is not None and model.config.vocab_size >= len(fallback):
        say("The student has no tokenizer of its own, and uses the teacher's.")
        tokenizer = fallback
    if tokenizer is None or not tokenizer.is_fast or tokenizer.pad_token_id is None:
        raise DistillError(
            f"The {role} comes with no fast tokenizer that has a padding token. Save one in its folder, "
            f"or pass {role}_tokenizer to `distill()`."
        )
    trained = not untrained_weights(model)
    return Loaded(copy.deepcopy(model) if isinstance(source, nn.Module) else model, tokenizer, trained)


def _classes(settings: RunSettings, corpus: Corpus, teacher: Loaded, student: Loaded | None) -> Classes:
    if settings.class_names and teacher.classes and not are_placeholders(teacher.classes):
        raise DistillError(f"The teacher names its classes already ({listed(teacher.classes)}). Drop --class_names.")
    counts = {name: Counter(row.label for row in rows if row.label is not None) for name, rows in corpus.splits.items()}
    declared = settings.class_names or corpus.class_names
    # A teacher can only learn the classes of its training rows, so a label seen elsewhere alone is a mistake.
    known = None if teacher.trained else counts["train"]
    classes = resolve_classes(
        sum(counts.values(), Counter()), declared, teacher.classes, student.classes if student else None, known
    )
    for merge in classes.merges():
        say(f"Read the labels {merge}.")
    return classes


def _with_new_head(model: Any, classes: Classes, seed: int) -> Any:
    """The same model with these classes. Its last layer starts afresh if their number differs."""
    set_seed(seed)
    config = copy.deepcopy(model.config)
    config.update(label_maps(classes.names))
    fresh = type(model)(config)
    shapes = {name: value.shape for name, value in fresh.state_dict().items()}
    fresh.load_state_dict({k: v for k, v in model.state_dict().items() if v.shape == shapes[k]}, strict=False)
    return fresh


def _check_layers(settings: RunSettings, args: DistillationArguments, teacher: Loaded, student: Loaded | None) -> None:
    config = (student or teacher).model.config
    if settings.student_layers is not None:
        check_depth(settings.student_layers, config)
    depth = settings.student_layers or config.num_hidden_layers
    layer_pairs(args.layer_map or "uniform", depth, teacher.model.config.num_hidden_layers)


def _check_positions(teacher: Loaded, classes: Classes, splits: Splits, args: DistillationArguments) -> None:
    names = teacher.classes or []
    order = class_order(classes.names, classes.of_teacher) or list(range(len(names)))
    spelling = {number: label for label, number in classes.numbers.items()}
    pairs = [f"{spelling.get(number, name)} = {names[order[number]]}" for number, name in enumerate(classes.names)]
    say(f"Labels are matched to the teacher's classes by position: {', '.join(pairs)}.")
    rows = [row for row in splits.train if row.label is not None]
    if not rows:
        return
    rows = _sample(rows, ROWS_CHECKED)
    predictor = TorchPredictor(teacher.model.to(args.device), teacher.tokenizer, args.max_length)
    predicted = predictor.logits([row.text for row in rows])[:, order].argmax(-1)
    gold = np.array([classes.number(row.label) for row in rows])
    check_positions(predicted, gold, [spelling.get(number, name) for number, name in enumerate(classes.names)])
    say(f"Matched so, the teacher gets {np.mean(predicted == gold):.0%} of {len(rows)} training rows right.")

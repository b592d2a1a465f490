"""A run's data and models, checked, so that what cannot work is refused before anything is trained."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_distill.classes import label_maps
from hf_distill.console import say
from hf_distill.data.corpus import Corpus
from hf_distill.data.labels import Classes
from hf_distill.data.rows import Rows
from hf_distill.data.splits import Splits, complete_splits
from hf_distill.deploy.convert import write_graphs
from hf_distill.errors import DistillError, first_line
from hf_distill.features.capture import Capture, depth, feature_name
from hf_distill.features.layer_map import layer_pairs
from hf_distill.models import fingerprint
from hf_distill.serving.decoders import DECODERS
from hf_distill.students.cut import check_depth
from hf_distill.tasks.base import Task
from hf_distill.training.loss_plan import LossPlan
from hf_distill.workflows.loading import Loaded, load, load_metric
from hf_distill.workflows.reading import check_gates, describe_labels, match_labels, read_data, read_unfamiliar
from hf_distill.workflows.run import Run

NOTHING_TO_LEARN_FROM = (
    "The teacher has no trained head, and the training rows have no labels to fine-tune it on. "
    "Name the labels with --label_column, or use a fine-tuned teacher."
)


@dataclass
class Job:
    task: Task
    teacher: Loaded
    student: Loaded | None
    """None for a student that is cut from the teacher, once that is trained."""
    classes: Classes
    splits: Splits
    unfamiliar: Rows | None
    metric: Any
    data: dict[str, Any]
    """The training data, as `distillation.json` describes it."""
    contents: dict[str, Any]
    """What a resumed run must find unchanged."""


def prepare(run: Run, scratch: Path, teacher_tokenizer: Any, student_tokenizer: Any) -> Job:
    task, corpus = read_data(run.settings, run.training, scratch, "train")
    run.settle(task)
    settings, args = run.settings, run.args
    unfamiliar = read_unfamiliar(settings, task, corpus, scratch)
    teacher, student = _load_models(run, task, corpus, teacher_tokenizer, student_tokenizer)
    _check_losses(run, teacher, student)

    classes, given = match_labels(settings, corpus, teacher, student, args.device, args.max_length)
    splits = _arranged(complete_splits(given), teacher, classes, args.max_length)
    say(f"Rows: {len(splits.train):,} train, {len(splits.validation):,} validation, {len(splits.test):,} test.")
    for line in (describe_labels("Training", splits.train, classes), *splits.notes):
        say(line)
    if not teacher.trained and not splits.train.labelled.any():
        raise DistillError(NOTHING_TO_LEARN_FROM)
    check_gates(settings, splits.test)
    metric = load_metric(settings.metric, task, len(classes.names), args.metric_for_best_model)

    if not teacher.trained:
        teacher.model = _with_new_head(teacher, classes, args.seed)
    if student is not None and student.classes != classes.names:
        student.model = _with_new_head(student, classes, args.seed)
    for role, each in (("teacher", teacher), ("student", student)):
        if each is not None:
            _try_out(each, role, classes, splits.validation[:2], args.max_length, scratch)
    pairs = splits.train.pairs and DECODERS[task.name].minds_pairs
    data = {"rows": len(splits.train), "fingerprint": splits.train.fingerprint(), "pairs": pairs}
    contents = {
        "teacher": fingerprint(teacher.model),
        "student": fingerprint(student.model) if student else None,
        "data set": [data["fingerprint"], splits.validation.fingerprint(), splits.test.fingerprint()],
    }
    return Job(task, teacher, student, classes, splits, unfamiliar, metric, data, contents)


def _load_models(run: Run, task: Task, corpus: Corpus, *processors: Any) -> tuple[Loaded, Loaded | None]:
    settings = run.settings
    set_seed(run.args.seed)  # loading initialises a head that the checkpoint lacks
    teacher, student = load(settings.teacher, task, "teacher", processors[0]), None
    if settings.student is not None:
        student = load(
            settings.student, task, "student", processors[1], (teacher, corpus.splits["train"][:1].inputs()[0])
        )
    for each in (teacher, student):
        if (
            each
            and each.classes
            and corpus.spellings
            and task.is_pretraining_head(each.classes, list(corpus.spellings))
        ):
            each.trained = False
    if not (teacher.trained or corpus.spellings) and task.has_classes:
        raise DistillError(NOTHING_TO_LEARN_FROM)
    if settings.teacher_image_size is not None:
        teacher.processor = task.resized_processor(teacher.processor, settings.teacher_image_size)
        if teacher.trained:
            raise DistillError("The teacher is trained already, at its own size of image. Drop teacher_image_size.")
    if settings.image_size is not None:
        resized = task.resized_processor((student or teacher).processor, settings.image_size)
        if student is None:
            raise DistillError("A student that is cut from the teacher has its size of image. Drop image_size.")
        student.processor = resized
    return teacher, student


def _arranged(splits: Splits, teacher: Loaded, classes: Classes, max_length: int | None) -> Splits:
    decoder = teacher.predictor(classes.names, max_length).decoder
    arranged = partial(teacher.task.arranged, decoder=decoder, processor=teacher.processor)
    validation, test = (arranged(rows, scored=True) for rows in (splits.validation, splits.test))
    return replace(splits, train=arranged(splits.train, scored=False), validation=validation, test=test)


def _with_new_head(loaded: Loaded, classes: Classes, seed: int) -> Any:
    """The same model with these classes. Its last layer starts afresh if their number differs."""
    model = loaded.model
    if loaded.is_plain or not classes.names:
        return model
    set_seed(seed)
    config = copy.deepcopy(model.config)
    config.update({"problem_type": None, **label_maps(classes.names)})
    fresh = loaded.task.rebuild(model, config)
    shapes = {name: value.shape for name, value in fresh.state_dict().items()}
    fresh.load_state_dict({k: v for k, v in model.state_dict().items() if v.shape == shapes[k]}, strict=False)
    return fresh


def _try_out(loaded: Loaded, role: str, classes: Classes, rows: Rows, max_length: int | None, scratch: Path) -> None:
    """What a user's module or size of image gets wrong shows here, and not after the training."""
    if not loaded.is_plain and loaded.task.main_input == "input_ids":
        return
    predictor = loaded.predictor(classes.names, max_length)
    try:
        (outputs, *_) = predictor.on_batch(
            loaded.task.processed(loaded.processor, predictor.decoder.flattened(rows.inputs()), max_length)
        )
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise DistillError(
            f"The {role} cannot run on the data: {first_line(error)} Check its `forward`, its vocabulary or image_size."
        ) from error
    if classes.names and outputs.shape[-1] != len(classes.names):
        raise DistillError(
            f"The {role} has {outputs.shape[-1]} outputs. Give it one for each of the {len(classes.names)} classes."
        )
    if loaded.is_plain:
        write_graphs(predictor, None, scratch)


def _check_losses(run: Run, teacher: Loaded, student: Loaded | None) -> None:
    model, layers = (student or teacher).model, run.settings.student_layers
    if layers is not None:
        check_depth(layers, model)
    plan = LossPlan(run.args, True, lambda: 0)
    if student is None and "hidden_weight" not in run.training:  # it gets one, once the teacher is trained
        plan.args = replace(run.args, hidden_weight=1)
    plan.check(teacher.task)
    plan.extra_weights({})
    if plan.on_features or not isinstance(run.args.layer_map, str):
        pairs = layer_pairs(run.args.layer_map or "uniform", layers or depth(model), depth(teacher.model))
        for role, each, features in zip(("student", "teacher"), (model, teacher.model), zip(*pairs)):
            Capture(each, list(map(feature_name, features)), role)

"""A run's teachers and its student, loaded and tried out."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_distill.classes import class_order
from hf_distill.data.corpus import Corpus
from hf_distill.data.labels import Classes
from hf_distill.data.rows import Rows
from hf_distill.deploy.convert import write_graphs
from hf_distill.depths import depth, recurrent_layers
from hf_distill.errors import DistillError, first_line
from hf_distill.features.capture import Capture, feature_name
from hf_distill.features.layer_map import layer_pairs
from hf_distill.ngrams import NGRAMS
from hf_distill.students.adapters import check_adaptable
from hf_distill.students.cut import check_depth
from hf_distill.students.narrow import narrow_config
from hf_distill.students.vocabulary import check_trimmable
from hf_distill.tasks.base import Task
from hf_distill.training.loss_plan import LossPlan
from hf_distill.training.sources import check_one_source
from hf_distill.workflows.loading import Loaded, in_one_direction, load, load_teacher
from hf_distill.workflows.run import Run

NOTHING_TO_LEARN_FROM = (
    "No model has a trained head, and the training rows have no labels to fine-tune one on. "
    "Name the labels with --label_column, or use a fine-tuned teacher."
)


def load_models(run: Run, task: Task, corpus: Corpus, *processors: Any) -> dict[str, Loaded]:
    """The first "teacher" and the "student", each if there is one to load."""
    settings, models = run.settings, {}
    check_one_source(bool(settings.teachers), run.args)
    if settings.hypothesis_template and (
        (settings.student is None and not settings.is_budget) or corpus.splits["train"].pairs
    ):
        raise DistillError("A zero-shot teacher reads single texts, and has no layers to cut. Name a --student for it.")
    set_seed(run.args.seed)  # loading initialises a head that the checkpoint lacks
    if settings.teachers:
        models["teacher"] = load_teacher(settings.teachers[0], task, settings, processors[0])
    if settings.student not in (None, NGRAMS):
        lender = (models["teacher"], corpus.splits["train"][:1].inputs()[0]) if models else None
        models["student"] = load(settings.student, task, "student", processors[1], lender, to_train=True)
    in_one_direction(models.values(), settings)
    wanted = list(corpus.spellings) or (models["teacher"].classes if "teacher" in models else None)
    for each in models.values():
        if each.classes and wanted and task.is_pretraining_head(each.classes, wanted):
            each.trained = False
    is_taught = corpus.soft_labels or ("teacher" in models and models["teacher"].trained)
    if task.has_classes and not (is_taught or corpus.spellings):
        raise DistillError(NOTHING_TO_LEARN_FROM)
    _resize_images(run, task, models)
    return models


def _resize_images(run: Run, task: Task, models: dict[str, Loaded]) -> None:
    if (side := run.settings.teacher_image_size) is not None:
        resized = task.resized_processor(next(iter(models.values())).processor, side)
        if "teacher" not in models or models["teacher"].trained:
            raise DistillError("The teacher is trained already, at its own size of image. Drop teacher_image_size.")
        models["teacher"].processor = resized
    if (side := run.settings.image_size) is not None:
        resized = task.resized_processor([*models.values()][-1].processor, side)
        if "student" not in models:
            raise DistillError("A student that is cut from the teacher has its size of image. Drop image_size.")
        models["student"].processor = resized


def load_other_teachers(run: Run, task: Task, classes: Classes, loaded: Iterable[Loaded]) -> list[Loaded]:
    others = [load_teacher(source, task, run.settings) for source in run.settings.teachers[1:]]
    in_one_direction([*loaded, *others], run.settings)
    for number, each in enumerate(others, 2):
        if not each.trained:
            raise DistillError(
                f"Teacher {number} has no trained head, and a run fine-tunes only the first. Reorder them."
            )
        class_order(classes.names or None, each.classes)
    return others


def check_ngrams(task: Task, tokenizer: Any) -> None:
    if not task.is_one_class_for_a_text:
        raise DistillError(
            f"A bag of n-grams gives a text one class, and the task is {task.name}. Use another student."
        )
    if not task.can_serve(tokenizer):
        raise DistillError("A bag of n-grams reads a teacher's tokens. Give it a --teacher, or a --student_tokenizer.")


def try_out(loaded: Loaded, role: str, classes: Classes, rows: Rows, max_length: int | None, scratch: Path) -> None:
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
    if loaded.is_plain and role == "student":
        write_graphs(predictor, None, scratch)


def check_student(run: Run, teacher: Loaded | None, student: Loaded | None) -> None:
    """Its shape, and the losses that compare it with the teacher."""
    settings, source = run.settings, student or teacher
    assert source is not None
    layers, widths = (
        settings.student_layers,
        (settings.student_hidden_size, settings.student_heads, settings.student_intermediate_size),
    )
    if layers is not None or settings.student_encoder_layers is not None:
        check_depth(depth(source.model) if layers is None else layers, source.model, settings.student_encoder_layers)
    if source.task.generates and any(recurrent_layers(source.model)):
        raise DistillError(
            f"A {type(source.model).__name__} has recurrent layers, and the export caches only keys and values. "
            "Name another student, or train this one with DistillationTrainer."
        )
    if settings.lora_rank:
        check_adaptable(source.model)
    for each in settings.assistant_layers or ():
        check_depth(each, (teacher or source).model)
    if any(each is not None for each in widths):
        narrow_config(source.model, *widths)
    if settings.trim_vocabulary and not (settings.is_budget and source.is_plain):  # then only small models are cut
        check_trimmable(source.model, source.processor)
    plan = LossPlan(run.args, bool(teacher or run.args.soft_label_column or run.args.teacher_ema), lambda: 0)
    if plan.on_features and (settings.student == NGRAMS or settings.is_budget or settings.hypothesis_template):
        raise DistillError(
            "This run's models share no features, and learn from logits alone. Drop the terms on features."
        )
    if student is None and not settings.is_budget and "hidden_weight" not in run.training:  # it gets one later
        plan.args = replace(run.args, hidden_weight=1)
    plan.check(source.task)
    plan.extra_weights({})
    if teacher and (plan.on_features or not isinstance(run.args.layer_map, str)):
        pairs = layer_pairs(run.args.layer_map or "uniform", layers or depth(source.model), depth(teacher.model))
        for role, model, features in zip(("student", "teacher"), (source.model, teacher.model), zip(*pairs)):
            Capture(model, list(map(feature_name, features)), role)

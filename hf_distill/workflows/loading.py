"""Loading a job's models and its metric."""

import copy
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import xxhash
from torch import nn
from transformers import set_seed

from hf_distill.calling import length_limit
from hf_distill.classes import label_maps
from hf_distill.console import say
from hf_distill.errors import DistillError, first_line, listed
from hf_distill.heads import Head
from hf_distill.inference import TorchPredictor
from hf_distill.languages import set_languages
from hf_distill.serving.tokenizing import lasting_parts
from hf_distill.students.linear import ngram_student
from hf_distill.tasks import check_fit
from hf_distill.tasks.base import Task
from hf_distill.teachers.zero_shot import zero_shot_teacher
from hf_distill.workflows.settings import ReadingSettings


@dataclass
class Loaded:
    task: Task
    model: Any
    processor: Any
    trained: bool
    """Whether its head came with it."""
    learning_rate: float | None = None
    """For a student that needs a higher one than usual, with a teacher or without."""

    @property
    def classes(self) -> list[str] | None:
        return self.task.classes(self.model) if self.trained else None

    @property
    def is_plain(self) -> bool:
        """Whether it is a user's module, and no transformers model."""
        return not hasattr(self.model, "save_pretrained")

    def processor_fingerprint(self) -> str:
        """A hash of how it reads its inputs."""
        definition = lasting_parts(self.task.definition(self.processor) or "{}")
        settings = self.task.serving_settings(self.model, self.processor, None)
        return xxhash.xxh3_128_hexdigest(json.dumps([definition, settings], sort_keys=True).encode())

    def predictor(self, classes: list[str], max_length: int | None, **settings: Any) -> TorchPredictor:
        """`classes` are those of a model that does not name its own."""
        labels = self.task.classes(self.model) or classes
        decoder = self.task.decoder(self.model, self.processor, max_length, labels=labels, **settings)
        return TorchPredictor(self.task, self.model, self.processor, decoder)


def load(
    source: Any,
    task: Task,
    role: str,
    processor: Any = None,
    lender: tuple[Loaded, Any] | None = None,
    to_train: bool = False,
) -> Loaded:
    """`lender` is the teacher and one input, for a student that comes without a processor."""
    model = task.load(copy.deepcopy(source) if isinstance(source, nn.Module) else source)
    loaded = Loaded(
        task, model, task.load_processor(model) if processor is None else processor, not task.untrained(model)
    )
    if loaded.is_plain and not to_train:
        raise DistillError(f"The {role} is a {type(model).__name__}. Only a run's student can be a plain module.")
    if loaded.trained and not (
        to_train and Head.of(model).kind == task.head and (task.fixed_outputs or task.has_classes)
    ):
        check_fit(task, Head.of(model), role)
    if loaded.processor is None and lender is not None:
        loaded.processor = task.lent_processor(lender[0].processor, model, lender[1])
        if loaded.processor is not None:
            say("The student has no tokenizer or image processor of its own, and uses the teacher's.")
    if not task.can_serve(loaded.processor):
        raise DistillError(
            f"The {role} comes with no {task.processor_needed}. Save one in its folder, "
            f"or pass {role}_tokenizer to `distill()`."
        )
    return loaded


def load_teacher(source: Any, task: Task, settings: ReadingSettings, processor: Any = None) -> Loaded:
    if settings.hypothesis_template is None:
        return load(source, task, "teacher", processor)
    if not task.is_one_class_for_a_text:
        raise DistillError(f"A zero-shot teacher gives each text one class. Drop the task {task.name}.")
    nli = load(source, task, "teacher", processor)
    model = zero_shot_teacher(nli.model, settings.class_names or (), settings.hypothesis_template, nli.processor)
    return replace(nli, model=model)


def in_one_direction(models: Iterable[Loaded], settings: ReadingSettings) -> None:
    set_languages(((each.model, each.processor) for each in models), settings.languages)


def bag_of_ngrams(
    task: Task, tokenizer: Any, teacher: Loaded | None, classes: list[str], rows: int, most_mb: float | None
) -> Loaded:
    """It could read any length, but the teacher reads its tokens."""
    model = ngram_student(classes, rows, most_mb)
    if teacher is not None:
        model.config.max_seq_length = length_limit(teacher.model, teacher.processor)
    return Loaded(task, model, tokenizer, trained=False)


def with_new_head(loaded: Loaded, classes: list[str], seed: int) -> Loaded:
    """The same model with these classes. Its last layer starts afresh if their number differs."""
    model = loaded.model
    if loaded.is_plain or not classes:
        return loaded
    set_seed(seed)
    config = copy.deepcopy(model.config)
    config.update({"problem_type": None, **label_maps(classes)})
    fresh = loaded.task.rebuild(model, config)
    shapes = {name: value.shape for name, value in fresh.state_dict().items()}
    fresh.load_state_dict({k: v for k, v in model.state_dict().items() if v.shape == shapes[k]}, strict=False)
    return replace(loaded, model=fresh)


def load_metric(metric: Any, task: Task, classes: int, criterion: str | None = None) -> Any:
    """The user's metric, tried out now so that it cannot fail after the training."""
    if criterion is not None and criterion.removeprefix("eval_") not in (criteria := ["loss", *task.metrics]):
        raise DistillError(f"metric_for_best_model is {criterion!r}. Use one of {listed(criteria)}.")
    if metric is None:
        return None
    if not task.takes_metric:
        raise DistillError(f"The task {task.name} is scored by {listed(task.metrics)} alone. Drop --metric.")
    labels, scored = (list(range(classes)), f"{classes} classes") if task.has_classes else ([0.0, 0.5, 1.0], "numbers")
    try:
        loaded = import_module("evaluate").load(metric) if isinstance(metric, str) else metric
        loaded.compute(predictions=labels, references=labels)
    except Exception as error:  # a metric is the user's code, and may raise anything
        raise DistillError(
            f"The metric {getattr(metric, 'name', metric)!r} cannot score {scored}: "
            f"{first_line(error)} A name needs `pip install evaluate`, and the Hub or a local script. "
            f"The built-in {listed(task.metrics)} need neither."
        ) from error
    return loaded

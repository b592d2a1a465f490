"""A run's data and models, checked, so that what cannot work is refused before anything is trained."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_distill.arguments import DistillationArguments
from hf_distill.classes import label_maps
from hf_distill.console import say
from hf_distill.data.labels import Classes
from hf_distill.data.rows import Rows
from hf_distill.data.splits import Splits, complete_splits
from hf_distill.errors import DistillError
from hf_distill.features.layer_map import layer_pairs
from hf_distill.models import fingerprint
from hf_distill.students.cut import check_depth
from hf_distill.workflows.loading import Loaded, load, load_metric
from hf_distill.workflows.reading import check_gates, describe_classes, match_classes, read_data, read_unfamiliar
from hf_distill.workflows.run import Run
from hf_distill.workflows.settings import RunSettings


@dataclass
class Job:
    teacher: Loaded
    student: Loaded | None
    """None for a student that is cut from the teacher, once that is trained."""
    classes: Classes
    splits: Splits
    unfamiliar: Rows | None
    metric: Any
    data: dict[str, Any]
    """The training data, as `distillation.json` describes it."""

    def contents(self) -> dict[str, Any]:
        """What a resumed run must find unchanged."""
        return {
            "teacher": fingerprint(self.teacher.model),
            "student": fingerprint(self.student.model) if self.student else None,
            "data set": [
                self.data["fingerprint"],
                self.splits.validation.fingerprint(),
                self.splits.test.fingerprint(),
            ],
        }


def prepare(run: Run, scratch: Path, teacher_tokenizer: Any, student_tokenizer: Any) -> Job:
    settings, args = run.settings, run.args
    corpus = read_data(
        settings, run.training.get("text_column"), run.training.get("text_pair_column"), scratch, "train"
    )
    unfamiliar = read_unfamiliar(settings, corpus, scratch)

    set_seed(args.seed)  # loading initialises a head that the checkpoint lacks
    teacher, student = load(settings.teacher, teacher_tokenizer, None, "teacher"), None
    if settings.student is not None:
        student = load(settings.student, student_tokenizer, teacher.tokenizer, "student")
    if not teacher.trained and not corpus.splits["train"].labelled.any():
        raise DistillError(
            "The teacher has no trained head, and the training rows have no labels to fine-tune it on. "
            "Name the labels with --label_column, or use a fine-tuned teacher."
        )
    _check_layers(settings, args, teacher, student)

    classes, given = match_classes(settings, corpus, teacher, student, args.device, args.max_length)
    splits = complete_splits(given)
    _describe(splits, classes)
    check_gates(settings, splits.test)
    metric = load_metric(settings.metric, len(classes.names), args.metric_for_best_model)

    if not teacher.trained:
        teacher.model = _with_new_head(teacher.model, classes, args.seed)
    if student is not None and student.classes != classes.names:
        student.model = _with_new_head(student.model, classes, args.seed)
    data = {"rows": len(splits.train), "fingerprint": splits.train.fingerprint(), "pairs": splits.train.pairs}
    return Job(teacher, student, classes, splits, unfamiliar, metric, data)


def _describe(splits: Splits, classes: Classes) -> None:
    train = splits.train
    say(f"Rows: {len(train):,} train, {len(splits.validation):,} validation, {len(splits.test):,} test.")
    say(describe_classes("Training", train, classes))
    for note in splits.notes:
        say(note)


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

"""The settings of a run, and the training arguments that follow from them."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hf_distill.arguments import DistillationArguments, option
from hf_distill.compat import warmup
from hf_distill.errors import DistillError, first_line
from hf_distill.hardware import fast_arguments
from hf_distill.results import ERRORS
from hf_distill.tasks import task_named
from hf_distill.training.checkpoints import STEPS_BETWEEN_CHECKPOINTS


def _as_for_training(name: str) -> Any:
    return option(None, DistillationArguments.__dataclass_fields__[name].metadata["help"])


@dataclass
class JobSettings:
    """What a run and a report have in common."""

    teacher: str | None = option(None, "Hub id or folder. A run fine-tunes it first if it has no trained head.")
    student: str | None = option(None, "Hub id or folder.")
    data: str | None = option(None, "A file, a folder of train, validation and test files, or a Hub data set.")
    dataset_config: str | None = option(None, "The subset of a Hub data set that has several.")
    encoding: str = option("utf-8", "The encoding of text files.")
    sheet: str | None = option(None, "The sheet of a workbook that has several.")
    label_column: str | None = option(None, "Column of the labels, where that is ambiguous; 'none' for no labels.")
    class_names: list[str] | None = option(None, "Names for a teacher's unnamed classes, in its order.")
    metric: str | None = option(None, "One more metric for the table: what `evaluate.load` takes, or returns.")
    ood_data: str | None = option(None, "A file of texts that belong to no class, to see how confident the models are.")
    max_drop: float | None = option(None, "Fail if the int8 student loses more points of its main metric than this.")
    max_latency_ms: float | None = option(None, "Fail if its p95 latency for one text is above this.")
    threads: int | None = option(None, "CPU threads for each process. Default: its share of the cores.")
    trust_remote_code: bool = option(False, "Let the models run code of their own.")
    overwrite: bool = option(False, "Replace the results that output_dir already holds.")


@dataclass
class ReportSettings(JobSettings):
    output_dir: str | None = option(None, "Where to write report.json and report.html.")
    baseline: str | None = option(None, "The student as trained on labels alone, if you have it.")
    task: str | None = _as_for_training("task")
    text_column: str | None = _as_for_training("text_column")
    text_pair_column: str | None = _as_for_training("text_pair_column")
    max_length: int | None = _as_for_training("max_length")

    def __post_init__(self) -> None:
        _check_values(vars(self), required=("teacher", "student", "data", "output_dir"))


@dataclass
class RunSettings(JobSettings):
    """What `distill()` takes besides the fields of `DistillationArguments`."""

    student_layers: int | None = option(None, "Keep this many layers of the teacher, or of the student if named.")
    student_dropout: float = option(0.0, "Dropout of a student that student_layers cuts.")
    freeze_embeddings: bool = option(True, "Leave the embeddings of such a student as they are.")
    teacher_learning_rate: float = option(3e-5, "For fine-tuning the teacher.")
    teacher_epochs: float | None = option(None, "For fine-tuning the teacher. Default: 3, or fewer on much data.")
    image_size: int | None = option(None, "The side of the student's images. Default: its processor's, or the data's.")
    teacher_image_size: int | None = option(
        None, "The same for a teacher that is fine-tuned. Default: its processor's."
    )
    baseline: bool = option(True, "Also train the student on the labels alone, to see what distillation adds.")
    baseline_learning_rate: float | None = option(None, "For that. Default: 1e-4, or 2e-3 for a plain module.")
    onnx: bool = option(True, "Include onnx/ when pushing to the Hub.")
    notes: list[str] | None = option(None, "Sentences to show under the table and in the model card.")


LEARNING_RATE, LEARNING_RATE_FROM_SCRATCH = 1e-4, 2e-3
SHARED_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "weight_decay": 0.01,
    "logging_steps": 10,
    "save_total_limit": 2,  # with 1, the Trainer deletes the last checkpoint before the model is saved
    "report_to": "none",
    "ddp_find_unused_parameters": False,
    **warmup(0.1),
}
FEW_CLASSES = 20
FOR_MANY_CLASSES = {"hidden_loss": "cosine", "hidden_weight": 3.0, "balance_losses": True}
"""For a cut student. The logits of many classes say much by themselves, and a heavy hidden term drowns them."""
# A run pushes once, when the student is exported and measured, and has read the columns already.
NOT_FOR_THE_TRAINER = {"push_to_hub": False, "text_column": None, "text_pair_column": None}
RECORDED = (
    "task",
    "learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "seed",
    "temperature",
    "alpha",
    "hidden_weight",
    "hidden_loss",
    "balance_losses",
    "layer_map",
)
"""Written to config.yaml even when left at their defaults, which a later release may change."""

POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *(
        "num_train_epochs",
        "teacher_epochs",
        "threads",
        "max_latency_ms",
        "max_length",
        "image_size",
        "teacher_image_size",
    ),
)

# The arguments that describe the machine or the data, and so hold for fine-tuning the teacher too.
SHARED_PREFIXES = (
    *("per_device_", "gradient_", "activation_", "dataloader_", "ddp_", "fsdp", "deepspeed"),
    *("bf16", "fp16", "tf32", "use_cpu", "seed", "data_seed", "full_determinism", "max_length", "class_weights"),
    *("task", "augment_images"),
)


def check_names(names: Iterable[str]) -> None:
    known = {each.name for kind in (RunSettings, DistillationArguments) for each in fields(kind) if each.init}
    for name in set(names) - known:
        guess = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean {guess[0]!r}?" if guess else "`hf-distill run --help` lists them."
        raise DistillError(f"There is no setting {name!r}. {advice}")


def split_settings(given: Mapping[str, Any]) -> tuple[RunSettings, dict[str, Any]]:
    """The run's own settings, and the rest, which are training arguments."""
    check_names(given)
    _check_values(given, required=("teacher", "data", "output_dir"))
    if given.get("student") is None and given.get("student_layers") is None:
        raise DistillError("No student was given. Name one with --student, or cut one with --student_layers 3.")
    for name in ("resume_from_checkpoint", "save_only_model"):
        if given.get(name):
            raise DistillError(
                f"Drop {name}: a run keeps whole checkpoints, and goes on when you give the same command."
            )
    if not 0 <= given.get("student_dropout", 0) < 1:
        raise DistillError(f"student_dropout is {given['student_dropout']!r}. Use a number from 0 to below 1.")
    training = dict(given)
    run = RunSettings(**{each.name: training.pop(each.name) for each in fields(RunSettings) if each.name in given})
    return run, training


def _check_values(given: Mapping[str, Any], required: Iterable[str]) -> None:
    for name in required:
        if given.get(name) is None:
            raise DistillError(f"No {name} was given. Set it with --{name}.")
    for name in POSITIVE:
        if given.get(name) is not None and not given[name] > 0:
            raise DistillError(f"{name} is {given[name]!r}. Use a number above 0.")


def student_arguments(training: Mapping[str, Any], folder: Path, cache: Path) -> Any:
    return _arguments(
        {"learning_rate": LEARNING_RATE, "teacher_cache_dir": str(cache), **training, **NOT_FOR_THE_TRAINER}, folder
    )


def teacher_arguments(run: RunSettings, training: Mapping[str, Any], folder: Path) -> Any:
    shared = {name: value for name, value in training.items() if name.startswith(SHARED_PREFIXES)}
    return _arguments({**shared, "learning_rate": run.teacher_learning_rate}, folder)


def baseline_arguments(
    learning_rate: float, training: Mapping[str, Any], folder: Path, steps: int, epoch_steps: int
) -> Any:
    """The student's own arguments, but for the learning rate: labels alone need a lower one than a teacher allows."""
    changes: dict[str, Any] = {"max_steps": steps, "learning_rate": learning_rate, "teacher_weights": None}
    changes |= {"schedule": None, "balance_losses": False}
    if _schedule(training)["eval_strategy"] == "epoch":  # the student's epochs, since the labelled rows may be few
        changes |= {"eval_strategy": "steps", "eval_steps": epoch_steps, "save_steps": epoch_steps}
        changes["save_strategy"] = "no" if training.get("save_strategy") == "no" else "steps"
    return _arguments({**training, **NOT_FOR_THE_TRAINER, **changes}, folder)


def cut_student_defaults(layers: int) -> dict[str, Any]:
    """The hidden states of a student cut from its teacher live in the teacher's own space.

    They are then the richest target, and they steady the training enough for a high learning rate.
    """
    return {"learning_rate": min(3e-4, 9e-4 / layers)}


def cut_hidden_weight(teacher_mean_square: float, last_layer_mapped: bool) -> float:
    """Relative to the states' size, which differs by orders of magnitude between architectures.

    It can be far higher where the last layer is left to learn from the logits alone.
    """
    return float(f"{(8 if last_layer_mapped else 100) / teacher_mean_square:.2g}")


def teacher_epochs(args: DistillationArguments, rows: int) -> int:
    return _epochs(args, rows, steps=2000, least=1, most=3)


def student_epochs(args: DistillationArguments, rows: int, from_scratch: bool = False) -> int:
    return _epochs(args, rows, *(8000, 5, 30) if from_scratch else (4000, 3, 6))


def _epochs(args: DistillationArguments, rows: int, steps: int, least: int, most: int) -> int:
    """Enough epochs for so many steps, within bounds."""
    return min(max(math.ceil(steps / steps_per_epoch(args, rows)), least), most)


def steps_per_epoch(args: DistillationArguments, rows: int) -> int:
    return math.ceil(rows / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))


def _arguments(values: Mapping[str, Any], folder: Path) -> DistillationArguments:
    machine = fast_arguments(values.get("use_cpu", False))
    if values.get("fp16") or values.get("bf16"):
        machine |= {"bf16": False, "fp16": False}
    schedule = _schedule(values)
    values = {name: value for name, value in values.items() if name != "save_strategy"}
    if "no" not in (schedule["eval_strategy"], schedule["save_strategy"]):
        # Whoever weighs the classes cares about the rare ones, which accuracy hardly sees.
        metrics = task_named(values["task"]).metrics if values.get("task") else ("loss",)
        criterion = "macro_f1" if values.get("class_weights") is not None and "macro_f1" in metrics else metrics[0]
        schedule |= {"load_best_model_at_end": True, "metric_for_best_model": criterion}
    if (chosen := values.get("metric_for_best_model")) and chosen.removeprefix("eval_") in ERRORS:
        schedule["greater_is_better"] = False
    try:
        return DistillationArguments(**{**SHARED_DEFAULTS, **machine, **schedule, **values, "output_dir": str(folder)})
    except DistillError:
        raise
    except (ValueError, TypeError) as error:
        raise DistillError(f"transformers refuses these settings: {first_line(error)}") from error


def _schedule(values: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluations and checkpoints in step with each other, whichever of them the user has set."""
    saving = values.get("save_strategy")
    by_steps = saving == "steps" or "eval_steps" in values or "save_steps" in values
    evaluating = values.get("eval_strategy", "steps" if by_steps else "epoch")
    if saving in (None, "best"):
        saving = "epoch" if evaluating == "no" else evaluating
    every = values.get("eval_steps") or values.get("save_steps") or STEPS_BETWEEN_CHECKPOINTS
    return {"eval_strategy": evaluating, "save_strategy": saving, "eval_steps": every, "save_steps": every}

"""The settings of a run, and the training arguments that follow from them."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hf_distill.arguments import DistillationArguments, option
from hf_distill.compat import warmup
from hf_distill.errors import DistillError, first_line
from hf_distill.hardware import fast_arguments
from hf_distill.tasks import DEFAULT_TASK


@dataclass
class RunSettings:
    """What `distill()` takes besides the fields of `DistillationArguments`."""

    teacher: str | None = option(None, "Hub id or folder. It is fine-tuned first if it has no trained head.")
    student: str | None = option(None, "Hub id or folder of the model to train. Default: cut from the teacher.")
    student_layers: int | None = option(None, "Keep this many layers of the teacher, or of the student if named.")
    student_dropout: float = option(0.0, "Dropout of a student that student_layers cuts.")
    freeze_embeddings: bool = option(True, "Leave the word embeddings of such a student as they are.")
    data: str | None = option(None, "A file, a folder of train, validation and test files, or a Hub data set.")
    dataset_config: str | None = option(None, "The subset of a Hub data set that has several.")
    encoding: str = option("utf-8-sig", "The encoding of text files.")
    label_column: str | None = option(None, "Column of the labels, where that is ambiguous; 'none' for no labels.")
    class_names: list[str] | None = option(None, "Names for a teacher's unnamed classes, in its order.")
    teacher_learning_rate: float = option(3e-5, "For fine-tuning the teacher.")
    teacher_epochs: float | None = option(None, "For fine-tuning the teacher. Default: 3, or fewer on much data.")
    metric: str | None = option(None, "One more metric for the table: what `evaluate.load` takes, or returns.")
    threads: int | None = option(None, "CPU threads for each process. Default: its share of the cores.")
    onnx: bool = option(True, "Include onnx/ when pushing to the Hub.")
    notes: list[str] | None = option(None, "Sentences to show under the table and in the model card.")
    overwrite: bool = option(False, "Replace the results that output_dir already holds.")


SHARED_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "weight_decay": 0.01,
    "logging_steps": 25,
    "save_total_limit": 1,
    "report_to": "none",
    "ddp_find_unused_parameters": False,
    **warmup(0.1),
}
RECORDED = (
    "learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "seed",
    "temperature",
    "alpha",
    "hidden_weight",
)
"""Written to config.yaml even when left at their defaults, which a later release may change."""

POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("num_train_epochs", "teacher_epochs", "threads"),
)

# The arguments that describe the machine, and so hold for fine-tuning the teacher too.
MACHINE_PREFIXES = (
    *("per_device_", "gradient_", "activation_", "dataloader_", "ddp_", "fsdp", "deepspeed"),
    *("bf16", "fp16", "tf32", "use_cpu", "seed", "data_seed", "full_determinism", "max_length"),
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
    for name in ("teacher", "data", "output_dir"):
        if given.get(name) is None:
            raise DistillError(f"No {name} was given. Set it with --{name}.")
    if given.get("student") is None and given.get("student_layers") is None:
        raise DistillError("No student was given. Name one with --student, or cut one with --student_layers 3.")
    for name in POSITIVE:
        if given.get(name) is not None and not given[name] > 0:
            raise DistillError(f"{name} is {given[name]!r}. Use a number above 0.")
    if not 0 <= given.get("student_dropout", 0) < 1:
        raise DistillError(f"student_dropout is {given['student_dropout']!r}. Use a number from 0 to below 1.")
    training = dict(given)
    run = RunSettings(**{each.name: training.pop(each.name) for each in fields(RunSettings) if each.name in given})
    return run, training


def checkpoint_to_resume(value: Any) -> str | bool:
    """True for the run's last checkpoint, False for none, or a checkpoint of the student."""
    if str(value).lower() in ("true", "false", "none"):
        return str(value).lower() == "true"
    if not Path(value, "trainer_state.json").is_file():
        raise DistillError(f"resume_from_checkpoint is {value!r}, which is no checkpoint. Use true for the last one.")
    return os.fspath(value)


def student_arguments(training: Mapping[str, Any], folder: Path, cache: Path) -> Any:
    # The workflow pushes once, when the student is exported and measured, and has already read the columns.
    fixed = {"push_to_hub": False, "text_column": None, "text_pair_column": None}
    return _arguments({"learning_rate": 1e-4, "teacher_cache_dir": str(cache), **training, **fixed}, folder)


def teacher_arguments(run: RunSettings, training: Mapping[str, Any], folder: Path) -> Any:
    machine = {name: value for name, value in training.items() if name.startswith(MACHINE_PREFIXES)}
    return _arguments({**machine, "learning_rate": run.teacher_learning_rate}, folder)


def cut_student_defaults(layers: int, teacher_mean_square: float) -> dict[str, float]:
    """For a student cut from its teacher, whose hidden states live in the teacher's own space.

    Those states are then the richest target, and they steady the training enough for a high learning rate. Their
    size differs by orders of magnitude between architectures, so their weight is relative to it.
    """
    return {"learning_rate": min(3e-4, 9e-4 / layers), "hidden_weight": float(f"{8 / teacher_mean_square:.2g}")}


def teacher_epochs(args: DistillationArguments, rows: int) -> int:
    return _epochs(args, rows, steps=2000, least=1, most=3)


def student_epochs(args: DistillationArguments, rows: int) -> int:
    return _epochs(args, rows, steps=4000, least=3, most=6)


def _epochs(args: DistillationArguments, rows: int, steps: int, least: int, most: int) -> int:
    """Enough epochs for so many steps, within bounds."""
    rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return min(max(math.ceil(steps * rows_per_step / rows), least), most)


def _arguments(values: Mapping[str, Any], folder: Path) -> DistillationArguments:
    machine = fast_arguments(values.get("use_cpu", False))
    if values.get("fp16") or values.get("bf16"):
        machine |= {"bf16": False, "fp16": False}
    saving = values.get("save_strategy", values.get("eval_strategy", "epoch"))
    evaluating = values.get("eval_strategy", saving if saving in ("epoch", "steps") else "epoch")
    schedule = {"eval_strategy": evaluating, "save_strategy": saving}
    if evaluating != "no" and saving != "no":
        schedule |= {"load_best_model_at_end": True, "metric_for_best_model": DEFAULT_TASK.main_metric}
    try:
        return DistillationArguments(**{**SHARED_DEFAULTS, **machine, **schedule, **values, "output_dir": str(folder)})
    except DistillError:
        raise
    except (ValueError, TypeError) as error:
        raise DistillError(f"transformers refuses these settings: {first_line(error)}") from error

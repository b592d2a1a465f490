"""The training arguments of each model in a run: our defaults, beneath the user's settings."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_distill.arguments import DistillationArguments
from hf_distill.compat import warmup
from hf_distill.data import soft_labels
from hf_distill.errors import DistillError, first_line
from hf_distill.hardware import PRECISION_VARIABLE, fast_arguments
from hf_distill.results import ERRORS
from hf_distill.tasks import task_named
from hf_distill.training.checkpoints import STEPS_BETWEEN_CHECKPOINTS

LEARNING_RATE, LEARNING_RATE_FOR_LORA, LEARNING_RATE_FROM_SCRATCH = 1e-4, 5e-4, 2e-3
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
ROWS_WITH_VARIANTS = 40_000
"""Past this many, variants cost more time than they gain."""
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

# The arguments that describe the machine or the data, and so hold for fine-tuning the teacher too.
SHARED_PREFIXES = (
    *("per_device_", "gradient_", "activation_", "dataloader_", "ddp_", "fsdp", "deepspeed"),
    *("bf16", "fp16", "tf32", "use_cpu", "seed", "data_seed", "full_determinism", "max_length", "class_weights"),
    *("task", "augment_images"),
)


def student_arguments(training: Mapping[str, Any], folder: Path, cache: Path) -> Any:
    stored = {"soft_label_column": soft_labels.COLUMN} if training.get("soft_label_column") else {}
    usual = {"learning_rate": LEARNING_RATE, "teacher_cache_dir": str(cache)}
    return _arguments({**usual, **training, **NOT_FOR_THE_TRAINER, **stored}, folder)


def teacher_arguments(learning_rate: float, training: Mapping[str, Any], folder: Path) -> Any:
    shared = {name: value for name, value in training.items() if name.startswith(SHARED_PREFIXES)}
    return _arguments({**shared, "learning_rate": learning_rate}, folder)


def baseline_arguments(
    learning_rate: float, training: Mapping[str, Any], folder: Path, steps: int, epoch_steps: int
) -> Any:
    """The student's own arguments, but for the learning rate: labels alone need a lower one than a teacher allows."""
    changes: dict[str, Any] = {"max_steps": steps, "learning_rate": learning_rate, "teacher_weights": None}
    changes |= {"schedule": None, "balance_losses": False, "teacher_ema": None, "soft_label_column": None}
    changes |= {"on_policy": 0.0, "teacher_completions": False}
    if _schedule(training)["eval_strategy"] == "epoch":  # the student's epochs, since the labelled rows may be few
        changes |= {"eval_strategy": "steps", "eval_steps": epoch_steps, "save_steps": epoch_steps}
        changes["save_strategy"] = "no" if training.get("save_strategy") == "no" else "steps"
    return _arguments({**training, **NOT_FOR_THE_TRAINER, **changes}, folder)


def cut_student_defaults(layers: int) -> dict[str, Any]:
    """The hidden states of a student cut from its teacher live in the teacher's own space.

    They are then the richest target, and they steady the training enough for a high learning rate.
    """
    return {"learning_rate": min(3e-4, 9e-4 / layers)}


def cut_writer_rate(config: Any) -> float:
    """For a language model that is cut, and has much to relearn. Wider ones bear less."""
    return 3e-4 * min(1, 768 / config.hidden_size)


def small_student_rate(config: Any, learns_much: bool) -> float:
    """For one that is narrowed, or that a budget cuts from a small model. Deeper and wider ones bear less.

    The full rate suits a narrowed one, or many classes. Otherwise it erases more pretraining than it repays.
    """
    full = min(1e-3, 2e-3 / config.num_hidden_layers) * min(1, 384 / config.hidden_size)
    return full if learns_much else 0.3 * full


def cut_hidden_weight(teacher_mean_square: float, last_layer_mapped: bool) -> float:
    """Relative to the states' size, which differs by orders of magnitude between architectures.

    It can be far higher where the last layer is left to learn from the logits alone.
    """
    return float(f"{(8 if last_layer_mapped else 100) / teacher_mean_square:.2g}")


def teacher_rate(config: Any, classes: int) -> float:
    """A head with many classes is slow to learn, and so is a narrow model. A wide one diverges easily."""
    at_768 = 1e-4 if classes > FEW_CLASSES else 3e-5
    return float(f"{min(max(at_768 * (768 / getattr(config, 'hidden_size', 768)) ** 3, 1e-5), 2e-4):.2g}")


def teacher_epochs(args: DistillationArguments, rows: int, classes: int) -> int:
    """A few epochs of a small data set are too few steps (Mosbach et al. 2021, arXiv:2006.04884)."""
    usual = _epochs(args, rows, steps=2000, least=1, most=5 if classes > FEW_CLASSES else 3)
    return max(usual, _epochs(args, rows, steps=300, least=1, most=10))


def student_epochs(args: DistillationArguments, rows: int, from_scratch: bool, variants: int) -> int:
    """`rows` counts the variants, with which a student takes up to twice the steps."""
    steps, *bounds = (8000, 5, 30) if from_scratch else (4000, 3, 6)
    return _epochs(args, rows, steps, *(math.ceil(each * min(1, 2 / (1 + variants))) for each in bounds))


def variants_of_each(most: int, rows: int) -> int:
    return max(0, min(most, ROWS_WITH_VARIANTS // rows - 1))


def planned_steps(args: DistillationArguments, rows: int) -> int:
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch(args, rows))


def _epochs(args: DistillationArguments, rows: int, steps: int, least: int, most: int) -> int:
    """Enough epochs for so many steps, within bounds."""
    return min(max(math.ceil(steps / steps_per_epoch(args, rows)), least), most)


def steps_per_epoch(args: DistillationArguments, rows: int) -> int:
    return math.ceil(rows / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size))


def _arguments(values: Mapping[str, Any], folder: Path) -> DistillationArguments:
    machine = fast_arguments(values.get("use_cpu", False))
    if values.get("fp16") or values.get("bf16"):
        machine |= {"bf16": False, "fp16": False}
    elif values.get(launched := os.environ.get(PRECISION_VARIABLE, "no")) is False:  # the launcher's would hold
        raise DistillError(
            f"{launched} is false, but the launcher asks for it. Use `accelerate launch --mixed_precision no`."
        )
    schedule = _schedule(values)
    values = {name: value for name, value in values.items() if name != "save_strategy"}
    if "no" not in (schedule["eval_strategy"], schedule["save_strategy"]):
        # Whoever weighs the classes cares about the rare ones, which accuracy hardly sees.
        metrics = task_named(values["task"]).metrics if values.get("task") else ("loss",)
        criterion = "macro_f1" if values.get("class_weights") is not None and "macro_f1" in metrics else metrics[0]
        schedule |= {"load_best_model_at_end": True, "metric_for_best_model": criterion}
    if (chosen := (schedule | values).get("metric_for_best_model")) and chosen.removeprefix("eval_") in ERRORS:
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

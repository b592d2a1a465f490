"""Where a student came from. It is published, so it holds no path, token or training text."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import datasets
import xxhash

from hf_distill import __version__
from hf_distill.arguments import DistillationArguments
from hf_distill.depths import can_cut, depth
from hf_distill.errors import DistillError
from hf_distill.models import fingerprint, hub_origin
from hf_distill.ngrams import NgramsForSequenceClassification
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks.base import Task

LOSS_SETTINGS = ("temperature", "alpha", "hidden_weight", "layer_map", "class_weights", "label_smoothing_factor")
CHOICES = (
    *("soft_loss", "hidden_loss", "losses", "schedule", "balance_losses", "augment_images"),
    *("teacher_ema", "soft_label_column", "teacher_text_column", "jsd_beta"),
    *("on_policy", "teacher_completions", "sampling_temperature", "max_new_tokens", "teacher_dtype"),
)
"""Settings of the loss that are recorded only where they differ from their defaults."""
TRAINING_SETTINGS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_ratio",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "optim",
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "bf16",
    "fp16",
    "max_length",
)
LIBRARIES = ("torch", "transformers", "accelerate", "tokenizers", "datasets", "onnx", "onnxruntime", "optimum")


def describe_run(
    task: Task, student: Any, teachers: Sequence[tuple[Any, str, float]], args: Any, state: Any
) -> dict[str, Any]:
    """`teachers` gives each one's model, fingerprint and weight."""
    values = args.to_dict()
    settings = {name: values[name] for name in LOSS_SETTINGS + TRAINING_SETTINGS if name in values}
    settings |= {name: values[name] for name in CHOICES if values[name] != getattr(DistillationArguments, name)}
    settings = json.loads(json.dumps(settings))  # as they will be read back, with lists for tuples
    is_plain = {} if hasattr(student, "save_pretrained") else {"module": type(student).__name__}
    is_ngrams = {"ngrams": True} if isinstance(student, NgramsForSequenceClassification) else {}
    return {
        "task": task.name,
        "classes": task.classes(student) or (task.classes(teachers[0][0]) if teachers else None),
        "student": origin(student) | {"layers": depth(student) if can_cut(student) else None} | is_plain | is_ngrams,
        "teachers": [describe_teacher(*each) for each in teachers],
        "settings": settings | {"processes": args.world_size},
        "seed": args.seed,
        "steps": state.global_step,
        "validation": _validation_scores(args, state),
        "versions": library_versions(),
    }


def describe_teacher(model: Any, content: str | None = None, weight: float = 1.0) -> dict[str, Any]:
    return origin(model) | {"fingerprint": content or fingerprint(model), "weight": weight}


def origin(model: Any) -> dict[str, Any]:
    """The Hub model that this one was loaded or fine-tuned from. Both are None for a folder of the user's."""
    name = getattr(model, "name_or_path", "")
    if os.path.isdir(name):
        manifest = read_manifest(Path(name))
        if "student" in manifest and not manifest["teachers"]:
            return {
                "name": manifest["student"]["name"],
                "revision": manifest["student"]["revision"],
                "fine_tuned": True,
            }
    hypotheses = getattr(getattr(model, "config", None), "hypotheses", None)
    return dict(zip(("name", "revision"), hub_origin(model))) | ({"hypotheses": hypotheses} if hypotheses else {})


def describe_data(dataset: Any) -> dict[str, Any]:
    """The number of rows and a hash of their content, where the data set can be read without side effects."""
    digest = xxhash.xxh3_128()
    if isinstance(dataset, datasets.Dataset):
        # Decoded, an image would be spelt with its address in memory.
        for column, kind in dataset.features.items():
            dataset = (
                dataset.cast_column(column, datasets.Image(decode=False))
                if isinstance(kind, datasets.Image)
                else dataset
            )
        for rows in dataset.with_format(None).iter(batch_size=1000):
            digest.update(repr(rows).encode())
    elif isinstance(dataset, list):
        for row in dataset:
            digest.update(repr(_without_images(row)).encode())
    else:
        return {"rows": len(dataset) if hasattr(dataset, "__len__") else None, "fingerprint": None}
    return {"rows": len(dataset), "fingerprint": digest.hexdigest()}


def _without_images(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {
        name: xxhash.xxh3_64_digest(each.tobytes()) if hasattr(each, "getexif") else each for name, each in row.items()
    }


def library_versions() -> dict[str, str]:
    versions = {"hf_distill": __version__}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def check_same_run(saved: Mapping[str, Any], current: Mapping[str, Any], checkpoint: str) -> None:
    """Refuse to resume towards another target: the stock Trainer compares only step and batch settings."""
    if "teachers" not in saved:
        return
    changes = [
        f"{name} was {saved['settings'].get(name)!r} and is now {current['settings'].get(name)!r}"
        for name in LOSS_SETTINGS + CHOICES
        if saved["settings"].get(name) != current["settings"].get(name)
    ]
    before, now = ([(each["fingerprint"], each["weight"]) for each in run["teachers"]] for run in (saved, current))
    if before != now and not saved["settings"].get("teacher_ema"):  # a moving average is in the checkpoint
        changes.append("the teacher is another one")
    if saved["data"]["fingerprint"] != current["data"]["fingerprint"]:
        changes.append("the training data differs")
    if changes:
        raise DistillError(
            f"Cannot resume from {checkpoint}: {'; '.join(changes)}. Restore what the run began with, "
            "or start a new run with that checkpoint as the student."
        )


def _validation_scores(args: Any, state: Any) -> dict[str, float]:
    """The evaluation of the weights that the trainer now holds, if there was one."""
    ended = any("train_runtime" in entry for entry in state.log_history)
    holds_best = ended and args.load_best_model_at_end and state.best_model_checkpoint
    step = state.best_global_step if holds_best else state.global_step
    # Each set of a dict has an entry of its own.
    entries = [entry for entry in state.log_history if entry["step"] == step]
    return {
        name.removeprefix("eval_"): float(value)
        for entry in entries
        for name, value in entry.items()
        if name.startswith("eval_") and isinstance(value, float) and not name.endswith(("runtime", "second", "time"))
    }

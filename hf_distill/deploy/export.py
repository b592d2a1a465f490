"""`export_onnx`: from a transformers folder to verified fp32 and int8 ONNX files."""

import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from hf_distill.classes import class_names
from hf_distill.console import quiet_libraries
from hf_distill.deploy.convert import write_graphs
from hf_distill.deploy.verify import verify
from hf_distill.errors import DistillError, listed
from hf_distill.hub.card import write_card
from hf_distill.losses.logits import NO_LABEL
from hf_distill.models import (
    WEIGHT_FILES,
    can_serve,
    length_limit,
    load_model,
    load_tokenizer,
    trusting_remote_code,
    untrained_weights,
)
from hf_distill.serving.manifest import (
    EXPORTED_FILES,
    FP32_FILE,
    INT8_FILE,
    ONNX_FOLDER,
    TOKENIZER_FILE,
    read_manifest,
    write_manifest,
)
from hf_distill.serving.predictor import Input, as_text
from hf_distill.tasks import DEFAULT_TASK, task_of
from hf_distill.texts import Text


def export_onnx(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    max_length: int | None = None,
    validation_texts: Sequence[Input] = (),
    validation_labels: Sequence[str | int | None] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write `onnx/model.onnx`, `onnx/model_quantized.onnx` and all else that `Predictor` needs.

    Args:
        model: A transformers folder, or a Hub id.
        output_dir: Where to write. Default: the model's own folder.
        max_length: Tokens that `Predictor` keeps of each text. Default: as in training, or the model's limit.
        validation_texts: Texts or pairs on which int8 may cost 0.5 points. Past that, sensitive operators stay float.
        validation_labels: Their classes, by name or number. A text without one is judged by the fp32 model's answer.
        overwrite: Replace an earlier export.
        trust_remote_code: Let the model run code of its own.

    Returns:
        The folder to give to `Predictor.from_pretrained`. Nothing is written there unless the checks pass.
    """
    if output_dir is None and not os.path.isdir(model):
        raise DistillError(f"{os.fspath(model)!r} is not a folder. To export a Hub model, give output_dir too.")
    folder = Path(output_dir or model)
    if not overwrite and any((folder / name).exists() for name in (FP32_FILE, INT8_FILE)):
        raise DistillError(f"{folder / ONNX_FOLDER} holds an export already. Pass overwrite to replace it.")

    elsewhere = folder.resolve() != Path(model).resolve()
    if elsewhere and any(any(folder.glob(pattern)) for pattern in (*WEIGHT_FILES, "pytorch_model*.bin")):
        raise DistillError(f"{folder} holds another model's weights. Export to a folder of its own.")

    with quiet_libraries(), trusting_remote_code(trust_remote_code):
        network, tokenizer = _load(model)
        pristine = copy.deepcopy(tokenizer)  # one that has been used saves its last truncation
        manifest = read_manifest(folder)
        serving = _serving_settings(
            network, tokenizer, max_length, read_manifest(Path(model)) if elsewhere else manifest
        )
        validation = _validation_rows(validation_texts, validation_labels, serving["labels"])
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
            staging = Path(temporary)
            serving |= write_graphs(network, tokenizer, serving["max_length"], validation, staging)
            pristine.backend_tokenizer.save(str(staging / TOKENIZER_FILE))
            write_manifest(staging, {"serving": serving})
            verify(staging, network, tokenizer)
            # tokenizer_config.json can override tokenizer.json, and only then does serving need a file of its own.
            if not elsewhere and _same_tokenizer(staging / TOKENIZER_FILE, folder / "tokenizer.json"):
                (staging / TOKENIZER_FILE).unlink()
                serving["tokenizer"] = "tokenizer.json"
            _move_export(staging, folder)
        if elsewhere:  # Optimum loads the graphs through these
            network.config.save_pretrained(folder)
            pristine.save_pretrained(folder)
    write_manifest(folder, manifest | {"serving": serving | {"exported_from": _source_fingerprint(folder)}})
    if "teachers" in manifest:
        write_card(folder)
    return folder


def recorded_length(model: Any) -> int | None:
    """The most tokens that a model was exported or trained to read, if its folder says."""
    record = read_manifest(Path(model.name_or_path)) if model.name_or_path else {}
    return record.get("serving", record.get("settings", {})).get("max_length")


def is_exported(folder: Path) -> bool:
    """Whether the folder holds an export of the very weights beside it."""
    serving = read_manifest(folder).get("serving")
    return bool(serving and (folder / INT8_FILE).exists() and serving["exported_from"] == _source_fingerprint(folder))


def drop_stale_export(folder: Path) -> dict[str, Any]:
    """After a save, delete an export that was made from other weights. Returns the record of one that still holds."""
    serving = read_manifest(folder).get("serving")
    if serving is None:
        return {}
    if is_exported(folder):
        return {"serving": serving}
    for name in EXPORTED_FILES:
        (folder / name).unlink(missing_ok=True)
    return {}


def _load(source: str | os.PathLike[str]) -> tuple[Any, Any]:
    # Eager attention exports as the plain pattern that ONNX Runtime knows.
    model = load_model(source, DEFAULT_TASK.model_class, attn_implementation="eager")
    if missing := untrained_weights(model):
        raise DistillError(
            f"{os.fspath(source)!r} lacks {listed(missing, most=4)}, so its predictions are random. "
            "Export a model that was fine-tuned to classify texts."
        )
    tokenizer = load_tokenizer(source)
    if not can_serve(tokenizer):
        raise DistillError(
            f"{os.fspath(source)!r} has no fast tokenizer with a padding token, which serving needs. "
            "Save one there with `tokenizer.save_pretrained`."
        )
    model.config.output_hidden_states = model.config.output_attentions = model.config.use_cache = False
    return model, tokenizer


def _serving_settings(model: Any, tokenizer: Any, max_length: int | None, training: dict[str, Any]) -> dict[str, Any]:
    return {
        "decoder": task_of(model, "model").name,
        "labels": class_names(model),
        "tokenizer": TOKENIZER_FILE,
        "max_length": length_limit(model, tokenizer, max_length or recorded_length(model)),
        "pairs": training.get("data", {}).get("pairs", False),
        "truncation_side": tokenizer.truncation_side,
        "padding_side": tokenizer.padding_side,
        "pad_token_id": tokenizer.pad_token_id,
        "segment_ids": "token_type_ids" in tokenizer.model_input_names,
    }


def _validation_rows(
    texts: Sequence[Input], labels: Sequence[str | int | None] | None, classes: Sequence[str]
) -> list[tuple[Text, int]]:
    labels = [None] * len(texts) if labels is None else labels
    if isinstance(texts, str) or len(labels) != len(texts):
        raise DistillError("Give validation_texts as a list, and as many validation_labels or none.")
    numbers = {None: NO_LABEL, NO_LABEL: NO_LABEL} | {key: n for n, name in enumerate(classes) for key in (n, name)}
    if strays := {str(label) for label in labels if label not in numbers}:
        raise DistillError(f"validation_labels holds {listed(sorted(strays))}. Use the classes {listed(classes)}.")
    return [(as_text(text), numbers[label]) for text, label in zip(texts, labels)]


def _move_export(staging: Path, folder: Path) -> None:
    (folder / ONNX_FOLDER).mkdir(exist_ok=True)
    for name in EXPORTED_FILES:
        if (staging / name).exists():
            (staging / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def _same_tokenizer(first: Path, second: Path) -> bool:
    if not second.is_file():
        return False
    one, other = (json.loads(path.read_bytes()) | {"truncation": None, "padding": None} for path in (first, second))
    return bool(one == other)


def _source_fingerprint(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(path for pattern in ("config.json", *WEIGHT_FILES) for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()

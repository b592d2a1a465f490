"""`export_onnx`: from a model's folder to verified fp32 and int8 ONNX files."""

import copy
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash
from torch import nn

from hf_distill import sentences
from hf_distill.console import quiet_libraries
from hf_distill.deploy import convert, generation
from hf_distill.deploy.validation import Examples, read_validation
from hf_distill.deploy.verify import verify
from hf_distill.errors import DistillError, listed
from hf_distill.heads import Head
from hf_distill.hub.card import write_card
from hf_distill.hub.fetch import stored_folder, stored_record
from hf_distill.inference import TorchPredictor
from hf_distill.languages import set_languages
from hf_distill.models import WEIGHT_FILES, fingerprint, trusting_remote_code, with_saved_weights
from hf_distill.serving.manifest import (
    EXPORTED_FILES,
    FP32_FILE,
    INT8_FILE,
    ONNX_FOLDER,
    TOKENIZER_FILE,
    read_manifest,
    write_manifest,
)
from hf_distill.serving.tokenizing import lasting_parts
from hf_distill.tasks import check_fit, task_named, task_of
from hf_distill.tasks.base import Task

ANY_WEIGHTS = (*WEIGHT_FILES, "pytorch_model*.bin")


def export_onnx(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    module: nn.Module | None = None,
    max_length: int | None = None,
    languages: Sequence[str] | None = None,
    validation_texts: Sequence[Any] | Examples = (),
    validation_labels: Sequence[Any] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write `onnx/model.onnx`, `onnx/model_quantized.onnx` and all else that `Predictor` needs.

    Args:
        model: A model's folder, or a Hub id.
        output_dir: Where to write. Default: the model's own folder.
        task: Default: the one that the model was trained for, or that its head is built for.
        module: For a student that is a plain `nn.Module`: one of its class. The weights are the folder's.
        max_length: Tokens that `Predictor` keeps of each text. Default: as in its last export or its training.
        languages: For NLLB or mBART, the source's code and the target's. Default: its tokenizer's.
        validation_texts: Inputs on which int8 may cost 0.5 points. Past that, sensitive operators stay float.
        validation_labels: Their labels, as a data file has them. Without, the fp32 model's answers are the measure.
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

    model = stored_folder(model) or model
    elsewhere = folder.resolve() != Path(model).resolve()
    if elsewhere and any(any(folder.glob(pattern)) for pattern in ANY_WEIGHTS):
        raise DistillError(f"{folder} holds another model's weights. Export to a folder of its own.")
    if elsewhere and module is None and (foreign := _foreign_files(folder)):
        raise DistillError(
            f"{folder} holds a {foreign[0]} that the export would replace. Export to a folder of its own."
        )

    with quiet_libraries(), trusting_remote_code(trust_remote_code):
        source = _load(model, task, module, max_length, languages)
        if is_exported(Path(model)):
            source.decoder.keep_tuning(read_manifest(Path(model))["serving"])
        pristine = copy.deepcopy(source.processor)  # one that has been used saves its last truncation
        manifest, definition = read_manifest(folder), source.task.definition(pristine)
        earlier, origin = manifest.get("serving", {}), {"source": fingerprint(source.model)} if elsewhere else {}
        if elsewhere and earlier.get("source") == origin["source"]:
            source.decoder.keep_tuning(earlier)
        write_graphs: Any = generation.write_graphs if source.task.generates else convert.write_graphs
        validation = None if source.task.generates else read_validation(source, validation_texts, validation_labels)
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
            staging = Path(temporary)
            record = write_graphs(source, validation, staging)
            serving = source.decoder.settings | record | origin
            if definition is not None:
                (staging / TOKENIZER_FILE).write_text(definition, encoding="utf-8")
                serving["tokenizer"] = TOKENIZER_FILE
            write_manifest(staging, {"serving": serving})
            (generation.verify if source.task.generates else verify)(staging, source)
            # tokenizer_config.json can override tokenizer.json, and only then does serving need a file of its own.
            if not elsewhere and _same_tokenizer(staging / TOKENIZER_FILE, folder / "tokenizer.json"):
                (staging / TOKENIZER_FILE).unlink()
                serving["tokenizer"] = "tokenizer.json"
            _move_export(staging, folder)
        if elsewhere and module is None:  # Optimum loads the graphs through these
            source.model.config.save_pretrained(folder)
            pristine.save_pretrained(folder)
    manifest.pop("results", None)  # they were measured on the files that these replace
    write_manifest(folder, manifest | {"serving": serving | {"exported_from": _source_fingerprint(folder)}})
    if "teachers" in manifest:
        write_card(folder)
    return folder


def exported_task(source: str | os.PathLike[str], name: str | None, trust_remote_code: bool = False) -> Task:
    with trusting_remote_code(trust_remote_code):
        return task_named(named) if (named := name or stored_record(source).get("task")) else task_of([Head.of(source)])


def recorded_length(record: Mapping[str, Any]) -> int | None:
    """The most tokens that a model was exported or trained to read, if its `distillation.json` says."""
    return record.get("serving", record.get("settings", {})).get("max_length")


def is_exported(folder: Path) -> bool:
    """Whether the folder holds an export of the very weights beside it."""
    serving = read_manifest(folder).get("serving")
    return bool(serving and (folder / INT8_FILE).exists() and serving["exported_from"] == _source_fingerprint(folder))


def check_not_stale(folder: Path) -> None:
    if (folder / INT8_FILE).exists() and not is_exported(folder):
        raise DistillError(
            f"{folder / ONNX_FOLDER} was exported from other weights or another config than those beside it. Run "
            "`hf-distill export --overwrite` on the folder, or pass --no_onnx."
        )


def copy_export(source: Path, target: Path) -> None:
    if serving := read_manifest(source).get("serving"):
        (target / ONNX_FOLDER).mkdir()
        for name in EXPORTED_FILES:
            if (source / name).exists():
                shutil.copy(source / name, target / name)
        write_manifest(target, {"serving": serving})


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


def _load(
    source: str | os.PathLike[str],
    task_name: str | None,
    module: nn.Module | None,
    max_length: int | None,
    languages: Sequence[str] | None,
) -> TorchPredictor:
    record, name = read_manifest(Path(source)), os.fspath(source)
    if (kind := record.get("student", {}).get("module")) and module is None:
        raise DistillError(
            f"{name!r} holds the weights of a {kind}. In Python, call export_onnx(..., module={kind}())."
        )
    task = exported_task(source, task_name)
    if module is None:
        # Eager attention exports as the plain pattern that ONNX Runtime knows.
        model = task.load(source, attn_implementation="eager")
        model.config.output_hidden_states = model.config.output_attentions = model.config.use_cache = False
    else:
        model = with_saved_weights(module, Path(source))
    if missing := task.untrained(model):
        raise DistillError(
            f"{name!r} lacks {listed(missing, most=4)}, so its predictions are random. "
            f"Export a model that was fine-tuned for the task {task.name}."
        )
    check_fit(task, Head.of(model), "model")
    processor = task.load_processor(source)
    if not task.can_serve(processor):
        raise DistillError(
            f"{name!r} has no {task.processor_needed}, which serving needs. Save one there with its `save_pretrained`."
        )
    set_languages([(model, processor)], languages)
    labels = task.classes(model) or record.get("classes") or []
    if task.has_classes and not labels:
        raise DistillError(
            f"Nothing in {name!r} names the module's classes. Train it with a teacher, or by `distill()`."
        )
    known = {"labels": labels, "pairs": record.get("data", {}).get("pairs", False)}
    return TorchPredictor(
        task, model, processor, task.decoder(model, processor, max_length or recorded_length(record), **known)
    )


def _foreign_files(folder: Path) -> list[str]:
    """Files with the names of a model's, which a model's config does not show to be one."""
    config = folder / "config.json"
    if config.is_file() and b'"model_type"' in config.read_bytes():
        return []
    return [name for name in (config.name, "tokenizer.json", "tokenizer_config.json") if (folder / name).exists()]


def _move_export(staging: Path, folder: Path) -> None:
    (folder / ONNX_FOLDER).mkdir(exist_ok=True)
    for name in EXPORTED_FILES:
        if (staging / name).exists():
            (staging / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def _same_tokenizer(first: Path, second: Path) -> bool:
    return (
        first.is_file() and second.is_file() and lasting_parts(first.read_bytes()) == lasting_parts(second.read_bytes())
    )


def _source_fingerprint(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    patterns = ("config.json", "generation_config.json", "chat_template.jinja", *ANY_WEIGHTS, *sentences.FILES)
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()

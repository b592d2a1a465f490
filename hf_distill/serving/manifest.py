"""`distillation.json`, the versioned record beside a student, and the names of the exported files."""

import json
from pathlib import Path
from typing import Any

from hf_distill.atomic import write_text
from hf_distill.errors import DistillError

MANIFEST = "distillation.json"
FORMAT_VERSION = 1

CANDIDATES_FOLDER = "candidates"
ONNX_FOLDER = "onnx"
FP32_FILE = f"{ONNX_FOLDER}/model.onnx"
INT8_FILE = f"{ONNX_FOLDER}/model_quantized.onnx"
TOKENIZER_FILE = f"{ONNX_FOLDER}/tokenizer.json"
WEIGHTS_SUFFIX = "_data"
"""A graph past the 2 GB limit of ONNX keeps its weights in a second file, named with this ending."""
EXPORTED_FILES = (FP32_FILE, INT8_FILE, FP32_FILE + WEIGHTS_SUFFIX, INT8_FILE + WEIGHTS_SUFFIX, TOKENIZER_FILE)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's record, or an empty one."""
    path = folder / MANIFEST
    if not path.is_file():
        return {}
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DistillError(f"{path} is damaged ({error!r}). Restore it, or delete it and export again.") from error
    if newer:
        raise DistillError(
            f"{path} has format version {manifest['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hf_distill."
        )
    return manifest


def refuse_a_runs_folder(folder: Path) -> None:
    """For a folder that turned out to hold no model."""
    if (folder / "student" / MANIFEST).is_file() and not (folder / "config.json").exists():
        raise DistillError(f"{folder} is a run's folder, not a model's. Its student is {folder / 'student'}.")


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, ensure_ascii=False)
    write_text(folder / MANIFEST, text + "\n")

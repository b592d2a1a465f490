"""A pushed student, read as its folder would be."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from hf_distill.errors import DistillError, first_line
from hf_distill.hub.push import STUDENT_FILES
from hf_distill.serving.manifest import INT8_FILE, MANIFEST, TOKENIZER_FILE, read_manifest


def stored_record(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The `distillation.json` of a folder or a Hub id, or an empty one."""
    if os.path.isdir(source):
        return read_manifest(Path(source))
    try:
        path = hf_hub_download(os.fspath(source), MANIFEST)
    except Exception:  # most models have none, and loading one that is out of reach says so
        return {}
    return read_manifest(Path(path).parent)


def stored_folder(source: str | os.PathLike[str]) -> Path | None:
    """A folder as it is, or the download of a Hub id that has a record, with its int8 file."""
    if os.path.isdir(source):
        return Path(source)
    if not stored_record(source):
        return None
    wanted = [*STUDENT_FILES, "*.py", f"{INT8_FILE}*", TOKENIZER_FILE]
    try:
        return Path(snapshot_download(os.fspath(source), allow_patterns=wanted))
    except Exception as error:  # the client's connection errors share no base class across its versions
        raise DistillError(f"Cannot download {source!r}. Check your connection: {first_line(error)}") from error

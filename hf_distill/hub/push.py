"""Uploading a student. Only files on a fixed list ever leave the machine."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers.dynamic_module_utils import get_relative_import_files

from hf_distill import sentences
from hf_distill.errors import DistillError, first_line
from hf_distill.hub.card import CARD, write_card
from hf_distill.models import VOCABULARY_FILES, WEIGHT_FILES
from hf_distill.serving.manifest import EXPORTED_FILES, MANIFEST, read_manifest

CONFIGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
ADAPTERS = "adapter_config.json"
STUDENT_FILES = (
    CARD,
    MANIFEST,
    *CONFIGS,
    ADAPTERS,
    *WEIGHT_FILES,
    *VOCABULARY_FILES,
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),  # of a student with code of its own
    *sentences.FILES,
    *("merges.txt", "bpe.codes", "entity_vocab.json", "sentencepiece.model"),
    "generation_config.json",
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    "special_tokens_map.json",
    "added_tokens.json",
)


def create_repository(
    name: str, token: str | None = None, private: bool | None = None, branch: str | None = None
) -> str:
    """The repository's full id. A new one is private unless the user has asked otherwise."""
    with _explained(f"Cannot create or reach the Hub repository {name!r}"):
        repo_id = str(HfApi().create_repo(name, token=token, private=private is not False, exist_ok=True).repo_id)
        if branch and branch != "main" and not branch.startswith("refs/"):
            HfApi().create_branch(repo_id, branch=branch, token=token, exist_ok=True)
        return repo_id


def check_pushable(folder: Path) -> None:
    if "teachers" not in read_manifest(folder):
        raise DistillError(f"{folder} holds no model that hf_distill trained. Give a run's student folder.")


def push_student(
    folder: Path,
    repo_id: str,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
    blocking: bool = True,
    onnx: bool = True,
) -> Any:
    """Upload the folder's student in one commit, and return the commit or, if not blocking, its future."""
    _check_base(folder)
    write_card(folder, repo_id, onnx)
    with _explained(f"The upload to {repo_id!r} failed"):
        return HfApi().upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            allow_patterns=[*STUDENT_FILES, *_own_code(folder), *(EXPORTED_FILES if onnx else ())],
            # An earlier student's export, shards or special tokens would be loaded with this one.
            delete_patterns=[*STUDENT_FILES, *EXPORTED_FILES],
            commit_message=message or "Upload the distilled student",
            token=token,
            revision=revision,
            run_as_future=not blocking,
        )


def _check_base(folder: Path) -> None:
    base = json.loads(path.read_bytes()).get("base_model_name_or_path") if (path := folder / ADAPTERS).exists() else ""
    if base and (Path(base).is_absolute() or Path(base).exists()):
        raise DistillError(
            f"The adapters in {folder} name the local folder {base} as their base, which nobody else can load. Push "
            f"that model, put its Hub id in {ADAPTERS} as base_model_name_or_path, and upload the folder."
        )


def _own_code(folder: Path) -> set[str]:
    """The modules that its configs name and those that they import, but none of the user's other scripts."""
    configs = [json.loads(path.read_bytes()) for name in CONFIGS if (path := folder / name).is_file()]
    named = re.findall(r'"(\w+)\.\w+"', json.dumps([each.get("auto_map") for each in configs]))
    modules = [str(path) for name in named if (path := folder / f"{name}.py").is_file()]
    return {Path(file).name for module in modules for file in (module, *get_relative_import_files(module))}


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's connection errors share no base class across its versions
        raise DistillError(
            f"{failure}. Check hub_model_id, your connection, and that your token may write (`hf auth login`). "
            f"The Hub client said: {first_line(error)}"
        ) from error

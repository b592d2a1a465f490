"""The model card, written from `distillation.json` alone."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hf_distill.atomic import write_text
from hf_distill.results import OTHER_TOKENIZER, result_rows
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks import task_named

CARD = "README.md"
CARD_KEYWORDS = {"language": "language", "license": "license", "tags": "tags", "dataset_tags": "datasets"}
"""The Trainer's keywords for a card, and the field of its metadata that each sets."""
SIGNATURE = "<!-- Written by hf_distill. Remove this line to keep your edits when the model is saved again. -->"


def write_card(folder: Path, repo_id: str | None = None, onnx: bool = True) -> None:
    """A README that is the user's own is left alone."""
    if not has_own_card(folder):
        run = {name: value for name, value in read_manifest(folder).items() if onnx or name != "serving"}
        write_text(folder / CARD, "\n\n".join(_sections(run, repo_id)) + "\n")


def has_own_card(folder: Path) -> bool:
    return (folder / CARD).exists() and SIGNATURE.encode() not in (folder / CARD).read_bytes()


def _sections(run: Mapping[str, Any], repo_id: str | None) -> Iterator[str]:
    teachers, student = run["teachers"], run["student"]
    task, module = task_named(run["task"]), student.get("module")
    taught_by, is_ngrams = _taught_by(run), student.get("ngrams")
    metadata: dict[str, Any] = {
        "library_name": "pytorch" if module or is_ngrams else task.library,
        "pipeline_tag": task.pipeline_tag,
    }
    if bases := [model["name"] for model in teachers or [student] if model["name"]]:
        metadata["base_model"] = bases[0] if len(bases) == 1 else bases
    metadata |= {CARD_KEYWORDS[name]: value for name, value in run.get("card", {}).items()}
    tags = metadata.get("tags", [])
    ours = {"hf_distill": True, "distillation": taught_by, "onnx": "serving" in run}
    metadata["tags"] = [*(tag for tag, holds in ours.items() if holds), *([tags] if isinstance(tags, str) else tags)]
    yield f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n{SIGNATURE}"

    yield f"# {_escape(repo_id or ('Distilled student' if taught_by else 'Fine-tuned model'))}"
    depth = f"{student['layers']}-layer " if student["layers"] else "bag-of-n-grams " if is_ngrams else ""
    source = f"distilled from {taught_by}" if taught_by else "trained on labels alone"
    start = f" It started from {_describe(student)}." if student["name"] else ""
    yield f"A {depth}{run['task'].replace('-lm', ' language').replace('-', ' ')} model, {source}.{start}"
    yield from map(_escape, run.get("notes", ()))
    if hypotheses := next((each["hypotheses"] for each in teachers if "hypotheses" in each), None):
        yield f"The teacher was zero-shot, with the hypotheses: {'; '.join(map(_escape, hypotheses))}"
    if run.get("other_tokenizer"):
        yield OTHER_TOKENIZER
    if languages := run.get("serving", {}).get("languages"):
        yield f"It translates {' into '.join(map(_escape, languages))}."
    if run["classes"]:
        yield f"Classes: {', '.join(map(_escape, run['classes']))}."

    if "results" in run:
        yield "## Results"
        yield _table(result_rows(run["results"]["models"], in_full=True))
        yield from map(_escape, run["results"]["notes"])
    elif run["validation"]:
        yield "## Results"
        yield _table(
            [["Validation metric", "Value"], *([name, f"{score:.4f}"] for name, score in run["validation"].items())]
        )

    yield "## Use"
    location = repo_id or "path/to/this/folder"
    code, text = task.example_call(location, run)
    if is_ngrams:
        code = f"import hf_distill.ngrams  # it is no transformer, and this adds it to transformers\n{code}"
    yield (
        f"`model.safetensors` holds the `state_dict` of a PyTorch {_escape(module)}."
        if module
        else f"```python\n{code}\n```"
    )
    if "serving" in run:
        yield "The int8 ONNX model runs without torch:"
        yield f'```python\nfrom hf_distill import Predictor\n\nPredictor.from_pretrained("{location}")([{text}])\n```'

    yield "## Training"
    settings = {**run["settings"], "seed": run["seed"], "training rows": run["data"]["rows"]}
    yield _table([["Setting", "Value"], *([name, str(value)] for name, value in settings.items() if value is not None)])
    yield "`distillation.json` records the revisions, the fingerprint of the data and the library versions."


def _taught_by(run: Mapping[str, Any]) -> str:
    if run["settings"].get("teacher_ema"):
        return "a moving average of itself"
    if run["settings"].get("soft_label_column"):
        return "stored soft labels"
    assistants = [f"a {layers}-layer assistant" for layers in run.get("assistants", ())]
    return " through ".join([" and ".join(map(_describe, run["teachers"])), *assistants])


def _describe(model: Mapping[str, Any]) -> str:
    if not model["name"]:
        return "a local model"
    link = f"[{model['name']}](https://huggingface.co/{model['name']})"
    return f"a fine-tuned copy of {link}" if model.get("fine_tuned") else link


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [" | ".join(map(_escape, row)) for row in rows]
    lines.insert(1, " | ".join(["---"] * len(rows[0])))
    return "\n".join(f"| {line} |" for line in lines)


def _escape(text: str) -> str:
    """Keep a user's text from being read as Markdown, HTML or a link. An underscore inside a word is harmless."""
    special = r"[\\`*\[\]<>|#&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))

"""Distil a classifier without any data: a small language model writes texts, and the teacher picks among them.

    python recipes/data_free.py --data labelled_test_file.csv

`--data` is optional, and is only scored. Give `--prompts` that start texts like those that the student will see.
"""

import argparse
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline, set_seed

from hf_distill import distill
from hf_distill.cli import errors_as_messages
from hf_distill.console import progress, quiet_libraries
from hf_distill.workflows.flags import read_flags
from hf_distill.workflows.reading import read_data
from hf_distill.workflows.settings import split_settings

DEFAULTS: dict[str, Any] = {
    "teacher": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
    "student_layers": 3,
    "output_dir": "runs/data_free",
}
PROMPTS = [
    f"{subject} {verb}"
    for subject in ("The film", "This movie", "The story", "The acting")
    for verb in ("is", "has", "feels", "never", "makes")
]
TEXTS_AT_A_TIME, NEW_TOKENS, LEAST_CONFIDENCE = 128, 20, 0.7


def generated(generator: str, prompts: list[str], count: int) -> list[str]:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(generator, padding_side="left"),
        AutoModelForCausalLM.from_pretrained(generator),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    starts, texts = cycle(prompts), []
    set_seed(0)
    for done in progress("Generating", range(0, count, TEXTS_AT_A_TIME)):
        batch = tokenizer(
            list(islice(starts, min(TEXTS_AT_A_TIME, count - done))),
            padding=True,
            return_tensors="pt",
            return_token_type_ids=False,
        )
        with torch.no_grad():
            tokens = model.generate(
                **batch, do_sample=True, top_k=200, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id
            )
        texts += [" ".join(text.split()) for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]
    return list(dict.fromkeys(texts))


def balanced(texts: list[str], teacher: str) -> list[str]:
    """As many of each class as of the rarest, among the texts that the teacher is sure of."""
    classify = pipeline("text-classification", model=teacher, batch_size=64)
    by_class: dict[str, list[str]] = {name: [] for name in classify.model.config.id2label.values()}
    for text, answer in zip(texts, classify(texts)):
        if answer["score"] >= LEAST_CONFIDENCE:
            by_class[answer["label"]].append(text)
    if missing := [name for name, each in by_class.items() if not each]:
        raise SystemExit(f"Error: No generated text is of the class {missing[0]!r}. Add --prompts that lead to it.")
    return [text for group in zip(*by_class.values()) for text in group]


def text_column(settings: dict[str, Any]) -> str:
    """That of the test file, which is read now so that its faults show before any text is generated."""
    run, given = split_settings({"task": "text-classification", **settings})
    with TemporaryDirectory() as scratch:
        return read_data(run, run.teachers[0], given, Path(scratch), "test")[1].columns.texts[0]


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--generator", help="Default: distilbert/distilgpt2.")
    own.add_argument("--prompts", nargs="+", help="Default: the starts of film reviews.")
    own.add_argument("--texts", type=int, help="How many to generate. Default: 8,000.")
    settings = DEFAULTS | read_flags(parents=[own], description=__doc__)
    writing = (
        settings.pop("generator", "distilbert/distilgpt2"),
        settings.pop("prompts", PROMPTS),
        settings.pop("texts", 8000),
    )
    column = text_column(settings) if "data" in settings else "text"
    digest = xxhash.xxh32_hexdigest(repr((writing, settings["teacher"], column)).encode())
    kept = Path(settings["output_dir"], f"generated-{digest}.parquet")
    if not kept.exists():
        with quiet_libraries():
            Dataset.from_dict({column: balanced(generated(*writing), settings["teacher"][0])}).to_parquet(
                kept.with_suffix(".partial")
            )
        kept.with_suffix(".partial").replace(kept)
    test = {"test": settings["data"]} if "data" in settings else {}
    settings["data"] = {"train": kept, **test}
    distill(**settings)


if __name__ == "__main__":
    with errors_as_messages():
        main()

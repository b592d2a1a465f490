"""A run's settings as command-line flags and as a config file, both read by one parser."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import yaml
from transformers import HfArgumentParser, TrainingArguments

from hf_distill.arguments import DistillationArguments
from hf_distill.atomic import write_text
from hf_distill.errors import DistillError
from hf_distill.limits import CONFIG_BYTES, check_size
from hf_distill.ngrams import NGRAMS
from hf_distill.serving.manifest import read_manifest
from hf_distill.teachers.assemble import as_list
from hf_distill.workflows.folder import RunFolder
from hf_distill.workflows.settings import FOR_A_BUDGET, SHAPE, RunSettings, check_names

INHERITED_IN_HELP = {
    *("output_dir", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "seed", "bf16"),
    *("push_to_hub", "hub_model_id", "hub_private_repo"),
}
# A replay replaces nothing, on the disk or on the Hub, and trusts no code, unless it is asked to again.
NOT_REPLAYED = ("overwrite", "trust_remote_code", "push_to_hub", "hub_token", "push_to_hub_token")
# What a config says that no longer holds once a flag gives another value for the key.
OUTDATED_BY = {
    "student": (*SHAPE, *FOR_A_BUDGET, "student_tokenizer", "notes"),
    **dict.fromkeys(SHAPE, (*FOR_A_BUDGET, "notes")),
    "teacher": ("teacher_weights",),
    "data": ("notes",),
}
GROUNDS_OF_CHOICES = (
    *("teacher", "student", *SHAPE, "lora_rank", "assistant_layers"),
    *("data", "unlabeled_data", "dataset_config", "sheet", "label_column", "task"),
)
TUNED_ALREADY = dict.fromkeys(("teacher_epochs", "teacher_image_size"))
"""What a run's own teacher needs no more."""


def read_flags(argv: Sequence[str] | None = None, parents: Sequence[Any] = (), **parser_options: Any) -> dict[str, Any]:
    """The settings for `distill()` that the flags and their --config file give, and no others."""
    parser = HfArgumentParser(
        [RunSettings, DistillationArguments],
        usage="%(prog)s --teacher ID --data PATH (--student_layers N | --max_drop POINTS) --output_dir OUT [options]",
        epilog="Every other field of transformers.TrainingArguments is a flag too.",
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
        parents=parents,
        **parser_options,
    )
    parser.add_argument("--config", type=Path, help="A YAML or JSON file of these settings, such as a run's own.")
    unlisted = {each.name for each in fields(TrainingArguments)} - INHERITED_IN_HELP
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that `distill()` can tell a choice from a default
        if action.dest in unlisted:
            action.help = argparse.SUPPRESS
    check_names(word[2:].partition("=")[0] for word in parser.parse_known_args(argv)[1] if word.startswith("--"))
    flags = vars(parser.parse_args(argv))
    if "config" not in flags:
        return flags
    path = flags.pop("config")
    lists = {action.dest for action in parser._actions if action.nargs == "+"}
    words = [word for name, value in _read_config(path).items() for word in _as_flag(name, value, lists)]
    config = vars(parser.parse_args(words))
    choices = {each: vars(parser.parse_args([f"--{each}"])) for each in config.pop("automatic", ())}
    # One whose value has been edited, or that a flag sets, is the user's now.
    held = [each for each, choice in choices.items() if choice.items() <= config.items() and not choice.keys() & flags]
    return _overridden(config, held, flags, RunFolder(path.parent))


def _overridden(config: dict[str, Any], automatic: list[str], flags: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    outdated = {name for flag in flags for name in OUTDATED_BY.get(flag, ())}
    changed = {
        name for name in flags.keys() & GROUNDS_OF_CHOICES if _located(flags[name]) != _located(config.get(name))
    }
    teacher, *others = _located(flags.get("teacher")) or [None]
    if teacher == os.path.abspath(run.teacher) and "started_from" in read_manifest(run.teacher):
        config |= TUNED_ALREADY
        changed -= {"teacher"} if others == config.get("teacher", [])[1:] else set()
    if changed:
        outdated |= names_of(automatic)
    elif automatic:
        config["automatic"] = automatic
    return {name: value for name, value in config.items() if name not in outdated} | flags


def as_automatic(choices: Mapping[str, Any]) -> list[str]:
    """A config's list of `name=value` for what its run chose."""
    return [flag.removeprefix("--") for name, value in choices.items() for flag in _as_flag(name, value, set())]


def names_of(automatic: Sequence[str]) -> set[str]:
    return {each.partition("=")[0] for each in automatic}


def read_settings[Settings](kind: type[Settings], argv: Sequence[str], **parser_options: Any) -> Settings:
    """For a command that takes no training arguments."""
    return kind(**vars(HfArgumentParser(kind, **parser_options).parse_args(argv)))


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """The settings that replay a run. A model, data set or metric that was given as an object is left out."""
    plain = plain_settings(settings)
    for name in plain.keys() & {
        "teacher",
        "student",
        "student_tokenizer",
        "small_models",
        "data",
        "unlabeled_data",
        "ood_data",
    }:
        places = _located(plain[name])
        plain[name] = places[0] if len(places) == 1 else places
    write_text(path, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in settings.items() if name not in NOT_REPLAYED}
    return {name: value for name, value in plain.items() if value not in (None, [], {})}


def _located(value: Any) -> list[Any]:
    return [os.path.abspath(each) if _is_path(each) else each for each in as_list(value)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and value not in (NGRAMS, "none") and os.path.exists(value)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        check_size("it", path.stat().st_size, CONFIG_BYTES, "Is it a data file?")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".json" and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError("it has an alias (*name), which could expand without limit. Write the value out.")
        # As text, for the parser to convert: YAML's own rules would make `no` a boolean and leave `1e-4` a string.
        config = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise DistillError(f"Cannot read the config {str(path)!r}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise DistillError(f"The config {str(path)!r} is not a mapping. Write one `name: value` on each line.")
    check_names(config)
    return {name: value for name, value in config.items() if value not in (None, "null", "~", "", [])}


def _as_flag(name: str, value: Any, lists: set[str]) -> Iterator[str]:
    if isinstance(value, list) and name in lists:
        yield from (f"--{name}", *map(str, value))
    elif isinstance(value, dict):
        yield f"--{name}={json.dumps(value)}"
    elif isinstance(value, list):
        items = [":".join(map(str, each)) if isinstance(each, list) else str(each) for each in value]
        yield f"--{name}={','.join(items)}"
    else:
        yield f"--{name}={value}"


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {name: plain for name, each in value.items() if (plain := _plain(each)) is not None}
    return value if isinstance(value, str | int | float) else None

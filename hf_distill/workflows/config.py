"""A run's settings as a config file: writing it, and what still holds of it when it is replayed with flags."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import xxhash
import yaml
from transformers import TrainingArguments

from hf_distill.atomic import write_text
from hf_distill.errors import DistillError
from hf_distill.limits import CONFIG_BYTES, check_size
from hf_distill.ngrams import NGRAMS
from hf_distill.serving.manifest import read_manifest
from hf_distill.teachers.assemble import as_list
from hf_distill.workflows.folder import RunFolder
from hf_distill.workflows.settings import FOR_A_BUDGET, SHAPE, check_names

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
CHOSEN_FOR = "chosen_for"
"""In a config, a hash of those grounds, which tells when one of them has been edited."""
HIDDEN_TERM = {"hidden_loss", "hidden_weight", "layer_map"}
CHOSEN_WITH_THE_HIDDEN_TERM = {*HIDDEN_TERM, "balance_losses", "learning_rate"}
DATA = {"data", "unlabeled_data", "ood_data"}
INPUTS = {"teacher", "student", "student_tokenizer", "small_models", *DATA}
OUTPUTS = {"output_dir", "teacher_cache_dir"}
INHERITED = {each.name for each in fields(TrainingArguments)}
TUNED_ALREADY = dict.fromkeys(("teacher_epochs", "teacher_image_size"))
"""What a run's own teacher needs no more."""


def with_config(flags: dict[str, Any], parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The flags over their --config file, whose values the same parser reads."""
    written = _read_config(path := flags.pop("config"))
    is_edited = written.pop(CHOSEN_FOR, None) not in (None, _grounds(written))
    check_names(written)
    whole = {name: value for name, value in written.items() if _fits_no_flag(name, value)}
    lists = {action.dest for action in parser._actions if action.nargs == "+"}
    words = [word for name, value in written.items() if name not in whole for word in _as_flag(name, value, lists)]
    config = vars(parser.parse_args(words)) | whole
    choices = {each: vars(parser.parse_args([f"--{each}"])) for each in config.pop("automatic", ())}
    # One whose value has been edited, or that a flag sets, is the user's now.
    edited = [each for each, choice in choices.items() if not choice.items() <= config.items()]
    automatic = [each for each, choice in choices.items() if each not in edited and not choice.keys() & flags]

    changed = _changed(config, flags, RunFolder(path.parent))
    outdated = {name for each in changed for name in OUTDATED_BY.get(each, ())}
    if is_edited or not changed.isdisjoint(GROUNDS_OF_CHOICES):
        outdated |= names_of(automatic)
    elif HIDDEN_TERM & (changed | names_of(edited)):
        outdated |= names_of(automatic) & CHOSEN_WITH_THE_HIDDEN_TERM
    if held := [each for each in automatic if names_of([each]).isdisjoint(outdated)]:
        config["automatic"] = held
    return {name: value for name, value in config.items() if name not in outdated} | flags


def _changed(config: dict[str, Any], flags: Mapping[str, Any], run: RunFolder) -> set[str]:
    """The flags that give another value. The run's own teacher is the same one, and `config` tunes it no more."""
    changed = {name for name in flags if _located(flags[name]) != _located(config.get(name))}
    teacher, *others = _located(flags.get("teacher")) or [None]
    if teacher == os.path.abspath(run.teacher) and "started_from" in read_manifest(run.teacher):
        config |= TUNED_ALREADY
        changed -= {"teacher"} if others == config.get("teacher", [])[1:] else set()
    return changed


def _fits_no_flag(name: str, value: Any) -> bool:
    return (name in DATA and isinstance(value, dict)) or (name == "report_to" and isinstance(value, list))


def _grounds(config: Mapping[str, Any]) -> str:
    """The same for a value and for its text in YAML."""
    grounds = [word for name in GROUNDS_OF_CHOICES if name in config for word in _as_flag(name, config[name], set())]
    return xxhash.xxh32_hexdigest(" ".join(grounds).lower().encode())


def as_automatic(choices: Mapping[str, Any]) -> list[str]:
    """A config's list of `name=value` for what its run chose."""
    return [flag.removeprefix("--") for name, value in choices.items() for flag in _as_flag(name, value, set())]


def names_of(automatic: Sequence[str]) -> set[str]:
    return {each.partition("=")[0] for each in automatic}


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """The settings that replay a run. A model, data set or metric that was given as an object is left out."""
    plain = plain_settings(settings)
    for name in plain.keys() & INPUTS:
        places = _located(plain[name])
        plain[name] = places[0] if len(places) == 1 else places
    plain |= {name: os.path.abspath(os.path.expanduser(plain[name])) for name in plain.keys() & OUTPUTS}
    if "automatic" in plain:
        plain[CHOSEN_FOR] = _grounds(plain)
    write_text(path, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in settings.items() if name not in NOT_REPLAYED}
    return {name: value for name, value in plain.items() if value not in (None, [], {})}


def _located(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [{split: _absolute(each) for split, each in value.items()}]
    return list(map(_absolute, as_list(value)))


def _absolute(value: Any) -> Any:
    is_path = isinstance(value, str) and value not in (NGRAMS, "none") and os.path.exists(value)
    return os.path.abspath(value) if is_path else value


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
    return {name: value for name, value in config.items() if value not in (None, "null", "~", "", [])}


def _as_flag(name: str, value: Any, lists: set[str]) -> Iterator[str]:
    if isinstance(value, list) and name in lists:
        yield from (f"--{name}", *map(str, value))
    elif isinstance(value, dict):
        yield f"--{name}={json.dumps(_with_numbers(value) if name in INHERITED else value)}"
    elif isinstance(value, list):
        items = [":".join(map(str, each)) if isinstance(each, list) else str(each) for each in value]
        yield f"--{name}={','.join(items)}"
    else:
        yield f"--{name}={value}"


def _with_numbers(value: Any) -> Any:
    """Within a mapping, transformers converts `0.5` itself, but neither `1e-6` nor `-1`."""
    if isinstance(value, dict):
        return {name: _with_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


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

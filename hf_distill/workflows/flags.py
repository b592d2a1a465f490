"""A run's settings as command-line flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser

from hf_distill.arguments import DistillationArguments
from hf_distill.workflows.config import INHERITED, with_config
from hf_distill.workflows.settings import RunSettings, check_names

INHERITED_IN_HELP = {
    *("output_dir", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "seed", "bf16"),
    *("push_to_hub", "hub_model_id", "hub_private_repo"),
}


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
    unlisted = INHERITED - INHERITED_IN_HELP
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that `distill()` can tell a choice from a default
        if action.dest in unlisted:
            action.help = argparse.SUPPRESS
    check_names(word[2:].partition("=")[0] for word in parser.parse_known_args(argv)[1] if word.startswith("--"))
    flags = vars(parser.parse_args(argv))
    return with_config(flags, parser) if "config" in flags else flags


def read_settings[Settings](kind: type[Settings], argv: Sequence[str], **parser_options: Any) -> Settings:
    """For a command that takes no training arguments."""
    return kind(**vars(HfArgumentParser(kind, **parser_options).parse_args(argv)))

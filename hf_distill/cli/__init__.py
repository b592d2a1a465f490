"""The `hf-distill` command. Each subcommand imports only what it needs, so `predict` and `bench` run without torch."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hf_distill import __version__
from hf_distill.cli.building import export, label, push, report, run, search
from hf_distill.cli.serving import bench, predict
from hf_distill.errors import DistillError, GateError

COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    each.__name__: each for each in (run, search, label, export, predict, bench, report, push)
}
GATE_MISSED = 3


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="hf-distill", description="Distil a model, and serve it as int8 ONNX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.__doc__, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    with errors_as_messages():
        COMMANDS[chosen.command](rest)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End with one message, and no traceback, for anything that the user can fix."""
    try:
        yield
    except GateError as error:
        print(f"Failed: {error}", file=sys.stderr)
        sys.exit(GATE_MISSED)
    except DistillError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"Error: {error}. Check that the file can be read or written, and that no other program holds it.")


def run_recipe(defaults: Mapping[str, Any], description: str | None) -> None:
    """For a script: `hf-distill run` with these settings beneath its flags."""
    from hf_distill.workflows.distill import distill
    from hf_distill.workflows.flags import read_flags

    with errors_as_messages():
        distill(**{**defaults, **read_flags(description=description)})

"""The `hf-distill` command. Each subcommand imports only what it needs, so `predict` and `bench` run without torch."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from hf_distill import __version__
from hf_distill.errors import DistillError

TEXTS_AT_A_TIME = 2048


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="hf-distill", description="Distil a text classifier, and serve it as int8 ONNX."
    )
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
    except DistillError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(argv: Sequence[str]) -> None:
    """Distil a teacher into a student, export it and measure it."""
    from hf_distill.workflows.distill import distill
    from hf_distill.workflows.flags import read_flags

    distill(**read_flags(argv, prog="hf-distill run", description=run.__doc__))


def export(argv: Sequence[str]) -> None:
    """Export a transformers model as fp32 and int8 ONNX."""
    parser = _parser(export, "A transformers folder, or a Hub id.")
    parser.add_argument("--output_dir", help="Default: the model's own folder.")
    parser.add_argument("--max_length", type=_positive, help="Tokens kept of each text. Default: as in training.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export.")
    flags = parser.parse_args(argv)
    from hf_distill.deploy.export import export_onnx

    print(f"Wrote {export_onnx(**vars(flags)) / 'onnx'}.")


def predict(argv: Sequence[str]) -> None:
    """Classify texts with an exported model, and print a line of JSON for each."""
    parser = _serving_parser(predict)
    parser.add_argument("texts", nargs="*", help="Default: the rows of --data, or else the lines of standard input.")
    parser.add_argument("--top_k", type=_positive, help="Print this many classes for each text.")
    parser.add_argument("--fp32", action="store_true", help="Use the fp32 model, not the int8 one.")
    parser.add_argument("--batch_size", type=_positive, default=32)
    flags = parser.parse_intermixed_args(argv)
    if flags.texts and flags.data:
        parser.error("give texts or --data, not both")
    from hf_distill.serving.predictor import Predictor

    predictor = Predictor.from_pretrained(flags.model, quantized=not flags.fp32, threads=flags.threads)
    texts = _file_texts(flags) if flags.data else iter(flags.texts or (line.rstrip("\r\n") for line in sys.stdin))
    typed = not (flags.data or flags.texts) and sys.stdin.isatty()
    while chunk := list(islice(texts, 1 if typed else TEXTS_AT_A_TIME)):
        answers = predictor(chunk, flags.top_k or "best", flags.batch_size)
        sys.stdout.buffer.write("".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in answers).encode())
        sys.stdout.flush()


def bench(argv: Sequence[str]) -> None:
    """Time an exported model on this machine, tokenization included."""
    parser = _serving_parser(bench)
    parser.add_argument("--batch_sizes", type=_positive, nargs="+", default=[1, 32])
    parser.add_argument("--calls", type=_positive, default=100, help="Timed calls for each row of the table.")
    flags = parser.parse_args(argv)
    from hf_distill.results import as_text
    from hf_distill.serving.bench import bench_rows

    texts = list(islice(_file_texts(flags), 10_000)) if flags.data else None
    print(as_text(bench_rows(flags.model, texts, flags.batch_sizes, flags.calls, flags.threads)))


def push(argv: Sequence[str]) -> None:
    """Upload a saved student to the Hub."""
    parser = _parser(push, "A student's folder.")
    parser.add_argument("repo_id")
    parser.add_argument("--public", action="store_true", help="Make a new repository public, not private.")
    parser.add_argument("--no_onnx", action="store_true", help="Leave onnx/ out.")
    flags = parser.parse_args(argv)
    from hf_distill.hub.push import check_pushable, create_repository, push_student

    check_pushable(Path(flags.model))
    repo_id = create_repository(flags.repo_id, private=not flags.public)
    print(f"Pushed to {push_student(Path(flags.model), repo_id, onnx=not flags.no_onnx).repo_url}.")


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    each.__name__: each for each in (run, export, predict, bench, push)
}


def _parser(command: Callable[..., None], model_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"hf-distill {command.__name__}", description=command.__doc__)
    parser.add_argument("model", help=model_help)
    return parser


def _serving_parser(command: Callable[..., None]) -> argparse.ArgumentParser:
    parser = _parser(command, "An exported folder, or a Hub id.")
    parser.add_argument("--data", type=Path, help="A CSV, TSV, JSON Lines or Parquet file of texts.")
    parser.add_argument("--text_column")
    parser.add_argument("--text_pair_column")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--threads", type=_positive, help="Default: all cores.")
    return parser


def _file_texts(flags: argparse.Namespace) -> Iterator[Any]:
    from hf_distill.data.columns import Columns, find_texts
    from hf_distill.data.tables import read_table

    table = read_table(flags.data, flags.encoding)
    columns = Columns(find_texts(table, flags.text_column, flags.text_pair_column))
    return map(columns.text, table.rows)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)

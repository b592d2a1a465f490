"""The `hf-distill` command. Each subcommand imports only what it needs, so `predict` and `bench` run without torch."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from hf_distill import __version__
from hf_distill.data.readers import READERS, read_table
from hf_distill.data.table import ReadOptions, Table, read_lines
from hf_distill.data.writers import check_writable, json_line, write_rows
from hf_distill.errors import DistillError, GateError

TEXTS_READ = 10_000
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


def run(argv: Sequence[str]) -> None:
    """Distil a teacher into a student, export it and measure it."""
    from hf_distill.workflows.flags import read_flags

    settings = read_flags(argv, prog="hf-distill run", description=run.__doc__)
    from hf_distill.workflows.distill import distill

    distill(**settings)


def export(argv: Sequence[str]) -> None:
    """Export a transformers model as fp32 and int8 ONNX."""
    parser = _parser(export, "A transformers folder, or a Hub id.")
    parser.add_argument("--output_dir", help="Default: the model's own folder.")
    parser.add_argument("--task", help="Default: the one that the model was trained for, or its head is built for.")
    parser.add_argument("--max_length", type=_positive, help="Tokens kept of each text. Default: as in training.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Let the model run code of its own.")
    _add_data_flags(parser, "Validation texts. If int8 costs over 0.5 points on them, sensitive operators stay float")
    flags = parser.parse_args(argv)
    from hf_distill.deploy.export import export_onnx, exported_task
    from hf_distill.deploy.precision import float_notes

    texts = (
        _first_texts(flags, exported_task(flags.model, flags.task, flags.trust_remote_code).columns)
        if flags.data
        else []
    )
    options = {name: getattr(flags, name) for name in ("task", "max_length", "overwrite", "trust_remote_code")}
    folder = export_onnx(flags.model, flags.output_dir, validation_texts=texts, **options)
    print(*float_notes(folder), f"Wrote {folder / 'onnx'}.", sep="\n")


def predict(argv: Sequence[str]) -> None:
    """Run an exported model. Each row comes out as it went in, with the answer added."""
    parser = _serving_parser(predict)
    parser.add_argument(
        "texts",
        nargs="*",
        help="Texts, or the paths of images. Default: the rows of --data, or else the lines of standard input.",
    )
    parser.add_argument("--output", type=Path, help="A .csv, .tsv or .jsonl file. Default: JSON Lines, printed.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
    parser.add_argument("--top_k", type=_positive, help="Give this many answers for each text.")
    parser.add_argument("--fp32", action="store_true", help="Use the fp32 model, not the int8 one.")
    parser.add_argument("--batch_size", type=_positive, default=32, help="The most texts in a batch.")
    parser.add_argument("--threads", type=_positive, help="Default: all cores.")
    flags = parser.parse_intermixed_args(argv)
    if flags.texts and flags.data:
        parser.error("give texts or --data, not both")
    from hf_distill.data.inputs import INPUTS
    from hf_distill.serving.predictor import Predictor
    from hf_distill.workflows.predict import answer_columns, predict_rows

    if flags.output:
        check_writable(flags.output, flags.overwrite)
    predictor = Predictor.from_pretrained(flags.model, not flags.fp32, threads=flags.threads, provider=flags.provider)
    kind = INPUTS[predictor.decoder.reads]
    if kind.needs_table and not flags.data:
        raise DistillError(f"This model reads {kind.kind}, in two columns. Give it a file with --data.")
    table, columns = _read_texts(flags, kind) if flags.data else (_typed(flags), kind(("text",)))
    added = answer_columns(table.columns, predictor.decoder.columns(flags.top_k or 1))
    interactive = not (flags.data or flags.texts) and sys.stdin.isatty()
    rows = predict_rows(
        predictor, table.rows, columns, added, flags.batch_size, flags.top_k or "best", 1 if interactive else None
    )
    if flags.output:
        write_rows(flags.output, [*table.columns, *added], rows)
        return
    for row in rows:
        sys.stdout.buffer.write(json_line(row).encode())
        if interactive:
            sys.stdout.flush()
    sys.stdout.flush()


def bench(argv: Sequence[str]) -> None:
    """Time an exported model on this machine, tokenization included."""
    parser = _serving_parser(bench)
    parser.add_argument("--files", choices=["fp32", "int8"], nargs="+", default=["fp32", "int8"])
    parser.add_argument("--threads", type=_positive, nargs="+", default=[None], help="Default: all cores.")
    parser.add_argument(
        "--lengths", type=_positive, nargs="+", help="In tokens. Default: those of --data, or 16 and 128."
    )
    parser.add_argument("--batch_sizes", type=_positive, nargs="+", default=[1, 8, 32])
    parser.add_argument("--calls", type=_positive, default=200, help="The most timed calls for each row of the table.")
    flags = parser.parse_args(argv)
    from hf_distill.data.inputs import INPUTS
    from hf_distill.serving.bench import HEADINGS, bench_rows

    def texts(reads: str) -> list[Any] | None:
        return _first_texts(flags, INPUTS[reads]) if flags.data else None

    grid = flags.files, flags.threads, flags.lengths, flags.batch_sizes
    for number, row in enumerate(bench_rows(flags.model, cache(texts), *grid, flags.calls, flags.provider)):
        for line in [row] if number else [HEADINGS, row]:  # each as it is ready, and no heading above an error
            print("  ".join(cell.rjust(len(heading)) for cell, heading in zip(line, HEADINGS)), flush=True)


def report(argv: Sequence[str]) -> None:
    """Compare any teacher and student on a test file."""
    from hf_distill.workflows.flags import read_report_flags

    settings = read_report_flags(argv, prog="hf-distill report", description=report.__doc__)
    from hf_distill.workflows.report import report_on

    report_on(settings)


def push(argv: Sequence[str]) -> None:
    """Upload a saved student to the Hub."""
    parser = _parser(push, "A student's folder.")
    parser.add_argument("repo_id")
    parser.add_argument("--public", action="store_true", help="Make a new repository public, not private.")
    parser.add_argument("--revision", help="The branch to push to. Default: main.")
    parser.add_argument("--no_onnx", action="store_true", help="Leave onnx/ out.")
    flags = parser.parse_args(argv)
    from hf_distill.hub.push import check_pushable, create_repository, push_student

    check_pushable(Path(flags.model))
    repo_id = create_repository(flags.repo_id, private=not flags.public, branch=flags.revision)
    commit = push_student(Path(flags.model), repo_id, revision=flags.revision, onnx=not flags.no_onnx)
    print(f"Pushed to {commit.repo_url}.")


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    each.__name__: each for each in (run, export, predict, bench, report, push)
}


def _parser(command: Callable[..., None], model_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"hf-distill {command.__name__}", description=command.__doc__)
    parser.add_argument("model", help=model_help)
    return parser


def _serving_parser(command: Callable[..., None]) -> argparse.ArgumentParser:
    parser = _parser(command, "An exported folder, or a Hub id.")
    _add_data_flags(parser, "A file of texts")
    parser.add_argument(
        "--provider", default="cpu", help="An installed ONNX Runtime provider, such as cuda or openvino."
    )
    return parser


def _add_data_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--data", type=Path, help=f"{purpose}: {', '.join(READERS)}, or a folder of images.")
    parser.add_argument("--text_column")
    parser.add_argument("--text_pair_column")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--sheet", help="The sheet of a workbook that has several.")


def _first_texts(flags: argparse.Namespace, kind: Any) -> list[Any]:
    table, columns = _read_texts(flags, kind)
    if not (texts := list(islice(filter(any, map(columns.read, table.rows)), TEXTS_READ))):
        raise DistillError(f"{table.name} has no texts. Add some, or leave out --data.")
    return texts


def _read_texts(flags: argparse.Namespace, kind: Any) -> tuple[Table, Any]:
    table = read_table(flags.data, ReadOptions(flags.encoding, flags.sheet))
    columns = kind.find(table, flags.text_column, flags.text_pair_column)
    skipped = f", skipping {table.above_header} row(s) above the header" if table.above_header else ""
    print(f"Reading {columns} of {table.name}{skipped}.", file=sys.stderr)
    return table, columns


def _typed(flags: argparse.Namespace) -> Table:
    lines = flags.texts or read_lines(sys.stdin.fileno(), flags.encoding)
    return Table("the input", ["text"], ({"text": line.rstrip("\r\n")} for line in lines))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)

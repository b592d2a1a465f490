"""The commands that run without torch."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hf_distill.atomic import KEEP_HALF_CHARACTERS
from hf_distill.cli.parsers import first_texts, positive, read_texts, serving_parser
from hf_distill.data.readers import READERS
from hf_distill.data.table import Table, read_lines
from hf_distill.data.writers import check_writable, json_line, write_rows
from hf_distill.errors import DistillError, GateError
from hf_distill.results import as_text


def predict(argv: Sequence[str]) -> None:
    """Run an exported model. Each row comes out as it went in, with the answer added."""
    parser = serving_parser(predict)
    parser.add_argument(
        "texts",
        nargs="*",
        help="Texts, or the paths of images. Default: the rows of --data, or else the lines of standard input.",
    )
    parser.add_argument("--output", type=Path, help="A .csv, .tsv or .jsonl file. Default: JSON Lines, printed.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file.")
    parser.add_argument("--top_k", type=positive, help="Give this many answers for each text.")
    parser.add_argument("--max_new_tokens", type=positive, help="For a language model. Default: 128.")
    parser.add_argument("--temperature", type=float, help="For a language model. Default: 0, the likeliest token.")
    parser.add_argument("--fp32", action="store_true", help="Use the fp32 model, not the int8 one.")
    parser.add_argument("--batch_size", type=positive, default=32, help="The most texts in a batch.")
    parser.add_argument("--threads", type=positive, help="Default: all cores.")
    flags = parser.parse_intermixed_args(argv)
    if flags.texts and flags.data:
        parser.error("give texts or --data, not both")
    if files := [text for text in flags.texts if Path(text).suffix.lower() in READERS and os.path.isfile(text)]:
        raise DistillError(f"{files[0]!r} is a file. To answer its rows, give it with --data.")
    from hf_distill.data.kinds import INPUTS
    from hf_distill.serving.predictor import Predictor
    from hf_distill.workflows.predict import answer_columns, predict_rows

    if flags.output:
        check_writable(flags.output, flags.overwrite)
    predictor = Predictor.from_pretrained(flags.model, not flags.fp32, threads=flags.threads, provider=flags.provider)
    kind = INPUTS[predictor.decoder.reads]
    if kind.needs_table and not flags.data:
        raise DistillError(f"This model reads {kind.kind}, in two columns. Give it a file with --data.")
    table, columns = read_texts(flags, kind) if flags.data else (_typed(flags), kind(("text",)))
    added = answer_columns(table.columns, predictor.decoder.columns(flags.top_k or 1))
    interactive = not (flags.data or flags.texts) and sys.stdin.isatty()
    sampling = {
        name: value for name in ("max_new_tokens", "temperature") if (value := getattr(flags, name)) is not None
    }
    if sampling and not predictor.decoder.generates:
        raise DistillError(f"This model writes no text. Drop --{min(sampling)}.")
    options = {"batch_size": flags.batch_size, "top_k": flags.top_k or "best", **sampling}
    rows = predict_rows(predictor, table.rows, columns, added, 1 if interactive else None, **options)
    if flags.output:
        write_rows(flags.output, [*table.columns, *added], rows)
        return
    for row in rows:
        sys.stdout.buffer.write(json_line(row).encode(errors=KEEP_HALF_CHARACTERS))
        if interactive:
            sys.stdout.flush()
    sys.stdout.flush()


def bench(argv: Sequence[str]) -> None:
    """Time an exported model on this machine, tokenization included."""
    parser = serving_parser(bench)
    parser.add_argument("--files", choices=["fp32", "int8"], nargs="+", default=["fp32", "int8"])
    parser.add_argument("--threads", type=positive, nargs="+", default=[None], help="Default: all cores.")
    parser.add_argument(
        "--lengths", type=positive, nargs="+", help="In tokens. Default: those of --data, or 16 and 128."
    )
    parser.add_argument("--batch_sizes", type=positive, nargs="+", default=[1, 8, 32])
    parser.add_argument("--calls", type=positive, default=200, help="The most timed calls for each row of the table.")
    parser.add_argument(
        "--max_latency_ms", type=float, help="Given a budget run's folder: name its best candidate within this p95."
    )
    flags = parser.parse_args(argv)
    from hf_distill.data.kinds import INPUTS
    from hf_distill.serving.bench import bench_rows

    def texts(reads: str) -> list[Any] | None:
        return first_texts(flags, INPUTS[reads]) if flags.data else None

    if flags.max_latency_ms is not None:
        _choose(flags, cache(texts))
        return
    grid = flags.files, flags.threads, flags.lengths, flags.batch_sizes
    for number, row in enumerate(bench_rows(flags.model, cache(texts), *grid, flags.calls, flags.provider)):
        for line in (
            [row.values()] if number else [row, row.values()]
        ):  # each as it is ready, and no heading above an error
            print("  ".join(cell.rjust(len(heading)) for cell, heading in zip(line, row)), flush=True)


def _choose(flags: argparse.Namespace, texts: Callable[[str], Any]) -> None:
    from hf_distill.serving.choosing import time_candidates

    if len(flags.threads) > 1 or flags.lengths:
        raise DistillError(
            "--max_latency_ms times one text as it is. Drop --lengths, and give one number of --threads."
        )
    timed = time_candidates(Path(flags.model), texts, flags.threads[0], flags.calls, flags.provider)
    rows = [
        [
            each.folder.name,
            "-" if each.score is None else f"{100 * each.score:.2f}",
            f"{each.p95_ms:.2f}",
            f"{each.size_mb:.1f}",
        ]
        for each in timed
    ]
    print(as_text([["Candidate", "Validation score", "p95 (ms)", "Size (MB)"], *rows]))
    if not flags.data:
        print("These are built-in inputs. Give --data for the latency of your own.")
    if not (fitting := [each for each in timed if each.p95_ms <= flags.max_latency_ms]):
        fastest = min(timed, key=lambda each: each.p95_ms)
        raise GateError(
            f"--max_latency_ms {flags.max_latency_ms:g} is missed: the fastest, {fastest.folder}, takes "
            f"{fastest.p95_ms:.3g} ms at p95. Raise it, or run the budget again with a lower one."
        )
    print(f"The best within {flags.max_latency_ms:g} ms is {fitting[0].folder}")


def _typed(flags: argparse.Namespace) -> Table:
    lines = flags.texts or read_lines(sys.stdin.fileno(), flags.encoding)
    return Table("the input", ["text"], ({"text": line.rstrip("\r\n")} for line in lines))

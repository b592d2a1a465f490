"""The commands that make, judge and publish a student."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hf_distill.cli.parsers import add_data_flags, first_texts, model_parser, positive


def run(argv: Sequence[str]) -> None:
    """Distil a teacher into a student, export it and measure it."""
    from hf_distill.workflows.flags import read_flags

    settings = read_flags(argv, prog="hf-distill run", description=run.__doc__)
    from hf_distill.workflows.distill import distill

    distill(**settings)


def search(argv: Sequence[str]) -> None:
    """Tune a run's loss and learning rate on validation data, and write its config."""
    from hf_distill.workflows.flags import read_flags

    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--trials", type=positive, help="Default: 20.")
    settings = read_flags(argv, [own], prog="hf-distill search", description=search.__doc__)
    from hf_distill.workflows import search as workflow

    workflow.search(**settings)


def label(argv: Sequence[str]) -> None:
    """Write a file's rows with a teacher's soft labels added."""
    from hf_distill.workflows.flags import read_settings
    from hf_distill.workflows.settings import LabelSettings

    usage = "%(prog)s --teacher ID --data FILE --output FILE.jsonl [options]"
    settings = read_settings(LabelSettings, argv, prog="hf-distill label", usage=usage, description=label.__doc__)
    from hf_distill.workflows import label as workflow

    workflow.label(settings)


def export(argv: Sequence[str]) -> None:
    """Export a transformers model as fp32 and int8 ONNX."""
    parser = model_parser(export, "A transformers folder, or a Hub id.")
    parser.add_argument("--output_dir", help="Default: the model's own folder.")
    parser.add_argument("--task", help="Default: the one that the model was trained for, or its head is built for.")
    parser.add_argument(
        "--max_length", type=positive, help="Tokens kept of each text. Default: as before, or in training."
    )
    parser.add_argument("--languages", nargs=2, help="For NLLB or mBART, the source's code and the target's.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Let the model run code of its own.")
    add_data_flags(parser, "Validation texts. If int8 costs over 0.5 points on them, sensitive operators stay float")
    flags = parser.parse_args(argv)
    from hf_distill.deploy.export import export_onnx, exported_task
    from hf_distill.deploy.precision import float_notes

    texts = (
        first_texts(flags, exported_task(flags.model, flags.task, flags.trust_remote_code).columns)
        if flags.data
        else []
    )
    options = {
        name: getattr(flags, name) for name in ("task", "max_length", "languages", "overwrite", "trust_remote_code")
    }
    folder = export_onnx(flags.model, flags.output_dir, validation_texts=texts, **options)
    print(*float_notes(folder), f"Wrote {folder / 'onnx'}.", sep="\n")


def report(argv: Sequence[str]) -> None:
    """Compare any teacher and student on a test file."""
    from hf_distill.workflows.flags import read_settings
    from hf_distill.workflows.settings import ReportSettings

    usage = "%(prog)s --teacher ID --student ID --data TEST_FILE --output_dir FOLDER [options]"
    settings = read_settings(ReportSettings, argv, prog="hf-distill report", usage=usage, description=report.__doc__)
    from hf_distill.workflows.report import report_on

    report_on(settings)


def push(argv: Sequence[str]) -> None:
    """Upload a saved student to the Hub."""
    parser = model_parser(push, "A student's folder.")
    parser.add_argument("repo_id")
    parser.add_argument("--public", action="store_true", help="Make a new repository public, not private.")
    parser.add_argument("--revision", help="The branch to push to. Default: main.")
    parser.add_argument("--no_onnx", action="store_true", help="Leave onnx/ out.")
    flags = parser.parse_args(argv)
    from hf_distill.deploy.export import check_not_stale
    from hf_distill.hub.push import check_pushable, create_repository, push_student

    check_pushable(Path(flags.model))
    if not flags.no_onnx:
        check_not_stale(Path(flags.model))
    repo_id = create_repository(flags.repo_id, private=not flags.public, branch=flags.revision)
    commit = push_student(Path(flags.model), repo_id, revision=flags.revision, onnx=not flags.no_onnx)
    print(f"Pushed to {commit.repo_url}.")

"""`hf-distill label`: a file's rows with a teacher's soft labels added, in constant memory."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack
from io import BytesIO
from itertools import batched, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from hf_distill.atomic import KEEP_HALF_CHARACTERS, write_text
from hf_distill.calling import autocast
from hf_distill.console import progress, quiet_libraries, say
from hf_distill.data.cells import as_class, unpacked
from hf_distill.data.columns import is_header_again
from hf_distill.data.readers import read_table
from hf_distill.data.soft_labels import COLUMN
from hf_distill.data.table import ReadOptions, Row, Table
from hf_distill.data.writers import check_writable, json_line
from hf_distill.errors import DistillError
from hf_distill.hardware import best_device, fast_arguments, training_threads, tuned_process
from hf_distill.heads import Head
from hf_distill.models import fingerprint, trusting_remote_code
from hf_distill.serving.chat import DATE_IN_TRAINING
from hf_distill.tasks import task_named, task_of
from hf_distill.teachers.placing import PRECISIONS, in_precision
from hf_distill.workflows.labellers import ClassLabeller, TokenLabeller
from hf_distill.workflows.loading import in_one_direction, load_teacher
from hf_distill.workflows.settings import LabelSettings


def label(settings: LabelSettings) -> Path:
    """The output appears when it is whole. After an interruption, the same call goes on from the last whole row.

    Under a launcher each process labels its share of the rows, and the first alone writes.
    """
    output, source = Path(str(settings.output)), Path(str(settings.data))
    if output.suffix.lower() != ".jsonl" or output.resolve() == source.resolve():
        raise DistillError(f"Cannot write {output.name!r}. Name a new file that ends in .jsonl.")
    partial, record, lock = (output.with_name(f".{output.name}.{part}") for part in ("partial", "progress", "lock"))
    processes = PartialState(cpu=best_device().type == "cpu")
    with ExitStack() as held, quiet_libraries(), tuned_process(), trusting_remote_code(settings.trust_remote_code):
        if processes.is_main_process:
            check_writable(output, settings.overwrite)
            try:
                held.enter_context(FileLock(lock, timeout=0))
            except Timeout as error:
                raise DistillError(
                    f"Another command is writing {output}. Wait for it, or choose another --output."
                ) from error
        _write(settings, source, partial, record, processes)
        if processes.is_main_process:
            partial.replace(output)
            for each in (record, lock):
                each.unlink(missing_ok=True)
    say(f"Wrote {output}.")
    return output


def _write(settings: LabelSettings, source: Path, partial: Path, record: Path, processes: PartialState) -> None:
    torch.set_num_threads(settings.threads or training_threads())
    task = task_named(settings.task) if settings.task else task_of([Head.of(str(settings.teacher))], role="teacher")
    labeller = (TokenLabeller if task.generates else ClassLabeller)(task)
    if task.main_input != "input_ids" or source.is_dir():
        raise DistillError("`label` reads one file of texts. Give it one, and a teacher of texts.")
    options = ReadOptions(settings.encoding, settings.sheet)
    table = read_table(source, options)
    if COLUMN in table.columns:
        raise DistillError(f"{table.name} has a column {COLUMN!r} already. Rename it, or label another file.")
    columns = task.columns.find(table, settings.text_column, settings.text_pair_column)
    if settings.hypothesis_template and len(columns.texts) > 1:
        raise DistillError(f"A zero-shot teacher reads single texts, not {columns}. Name one with --text_column.")
    total = 0
    for total, row in enumerate(_rows(read_table(source, options)), 1):  # a file that is mended later starts afresh
        try:
            labeller.check(columns.read(row))
        except DistillError as error:
            raise DistillError(f"Row {total:,} of {table.name}: {error}") from error
    teacher = load_teacher(settings.teacher, task, settings)
    in_one_direction([teacher], settings)
    classes = labeller.classes(teacher, settings)
    teacher.model = in_precision(teacher.model, settings.teacher_dtype)
    predictor: Any = teacher.predictor(classes, settings.max_length, date=DATE_IN_TRAINING)
    with source.open("rb") as content:
        sources = fingerprint(teacher.model), hashlib.file_digest(content, "sha256").hexdigest()
    identity = [*sources, task.name, classes, columns.texts, settings.encoding, settings.sheet, settings.max_length]
    writes = processes.is_main_process
    own = _resumed(partial, record, json.dumps(identity), settings.overwrite) if writes else 0
    identities, (done, *_) = zip(*gather_object([(identity, own)]))
    if any(each != identity for each in identities):
        raise DistillError("The processes have different teachers or files. Give every machine the same ones.")
    say(f"Labelling {columns} of {table.name}" + (f", going on after {done:,} rows." if done else "."))

    teacher.model.to(processes.device)
    dtype = PRECISIONS.get(settings.teacher_dtype or "", torch.bfloat16 if fast_arguments()["bf16"] else torch.float32)
    rows, count = islice(_rows(table), done, None), processes.num_processes
    with partial.open("ab") if writes else BytesIO() as file, progress("Labelling", total=total, done=done) as bar:
        for chunk in batched(rows, count * labeller.rows_at_a_time):
            texts = {place: text for place, row in enumerate(chunk) if any(text := columns.read(row))}
            share = dict(islice(texts.items(), processes.process_index, None, count))
            with autocast(processes.device, dtype):
                found = labeller.cells(predictor, list(share.values()), settings.batch_size) if share else []
            cells = dict(gather_object(list(zip(share, found))))
            if writes:
                lines = "".join(json_line({**row, COLUMN: cells.get(n)}) for n, row in enumerate(chunk))
                file.write(lines.encode(errors=KEEP_HALF_CHARACTERS))
                file.flush()
            bar.update(len(chunk))


def _resumed(partial: Path, record: Path, identity: str, overwrite: bool) -> int:
    """The number of whole rows that an earlier call wrote. What follows them is cut off."""
    if not (partial.exists() and record.exists() and record.read_text(encoding="utf-8") == identity):
        if partial.exists() and partial.stat().st_size and not overwrite:
            raise DistillError(
                f"{partial} holds unfinished labels of another teacher, file or setting. Give the same command to "
                "finish them, or pass --overwrite."
            )
        partial.write_bytes(b"")
        write_text(record, identity)
    rows = size = 0
    with partial.open("r+b") as file:
        for line in file:
            if line.endswith(b"\n"):
                rows, size = rows + 1, size + len(line)
        file.truncate(size)
    return rows


def _rows(table: Table) -> Iterator[Row]:
    """JSON has no place for the names that a `ClassLabel`'s numbers stand for, so the names are written."""

    def named(cell: Any, names: list[str]) -> Any:
        cell = unpacked(cell)
        return [as_class(each, names) for each in cell] if isinstance(cell, list) else as_class(cell, names)

    for row in table.rows:
        if not is_header_again(row):
            yield {**row, **{column: named(row[column], names) for column, names in table.class_names.items()}}

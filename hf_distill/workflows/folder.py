"""A run's folder, where a result appears whole and is never replaced unasked."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_distill.errors import DistillError, listed
from hf_distill.teachers.assemble import CACHE_FOLDER


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser()
        self.teacher = self.root / "teacher"
        self.student = self.root / "student"
        self.config = self.root / "config.yaml"
        self.report = self.root / "report.json"
        self.cache = self.root / CACHE_FOLDER
        self.teacher_checkpoints = self.root / "teacher_checkpoints"
        self.student_checkpoints = self.root / "student_checkpoints"

    def check_free(self, *paths: Path) -> None:
        if taken := [path.name for path in paths if path.is_file() or any(path.glob("*"))]:
            resume = ", --resume_from_checkpoint true to go on" if any("checkpoints" in name for name in taken) else ""
            raise DistillError(
                f"{self.root} already holds {listed(taken)}. Choose another --output_dir, "
                f"or pass --overwrite to replace that{resume}."
            )

    def create(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DistillError(f"Cannot make the folder {self.root} ({error}). Choose another --output_dir.") from error


@contextmanager
def replacing(target: Path, writes: bool) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `target`. Only the process that `writes` moves anything."""
    partial, previous = (target.with_name(f".{target.name}.{stage}") for stage in ("partial", "previous"))
    if writes:
        for leftover in (partial, previous):
            shutil.rmtree(leftover, ignore_errors=True)
    yield partial
    if writes:
        if target.exists():
            target.rename(previous)
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)

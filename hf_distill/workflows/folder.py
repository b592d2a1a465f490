"""A job's folder: where each result goes, and one job in it at a time."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from accelerate import PartialState
from filelock import FileLock, Timeout

from hf_distill.console import is_main_process
from hf_distill.disks import disk_groups
from hf_distill.errors import DistillError, causes, listed
from hf_distill.report.contenders import ASSISTANT
from hf_distill.report.files import HTML_FILE, JSON_FILE
from hf_distill.serving.manifest import CANDIDATES_FOLDER, read_manifest
from hf_distill.teachers.store import CACHE_FOLDER

# safetensors, torch and Arrow each report a failed write in their own words, with no errno.
FULL_DISK = re.compile("No space left|quota exceeded|File too large|file write failed|unexpected pos|iostream error")


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser()
        self.teacher, self.student, self.baseline = (self.root / name for name in ("teacher", "student", "baseline"))
        self.config = self.root / "config.yaml"
        self.report, self.page = self.root / JSON_FILE, self.root / HTML_FILE
        self.candidates, self.trials = self.root / CANDIDATES_FOLDER, self.root / "search_journal.log"
        self.cache = self.root / CACHE_FOLDER
        self.work = self.root / ".work"

    def assistant(self, layers: int) -> Path:
        return self.root / f"{ASSISTANT}{layers}"

    @staticmethod
    def checkpoints(model: Path) -> Path:
        return model.with_name(f"{model.name}_checkpoints")

    def old_candidates(self) -> list[Path]:
        """What a budget wrote, and nothing else that a folder of that name may hold."""
        made = [each for each in self.candidates.glob("*/") if "teachers" in read_manifest(each)]
        return made + [each.parent for each in self.candidates.glob("*_checkpoints/checkpoint-*")]

    def check_free(self, *paths: Path, reason: str = "") -> None:
        if taken := [path.name for path in paths if path.is_file() or any(path.glob("*"))]:
            raise DistillError(
                f"{self.root} already holds {listed(taken)}{reason}. Choose another --output_dir, "
                "or pass --overwrite to replace that."
            )

    @contextmanager
    def occupied(self) -> Iterator[Path]:
        """Hold the folder, and give a private place in it for temporary files. The lock dies with the process."""
        scratch = self.work / "scratch"
        with _explaining_a_full_disk(self.root), ExitStack() as cleanup:
            try:
                self.work.mkdir(mode=0o700, parents=True, exist_ok=True)
                if is_main_process():
                    cleanup.enter_context(FileLock(self.work / "lock", timeout=0))
            except Timeout as error:
                raise DistillError(
                    f"Another run is using {self.root}. Wait for it, or choose another --output_dir."
                ) from error
            except OSError as error:
                raise DistillError(
                    f"Cannot make the folder {self.root} ({error}). Choose another --output_dir."
                ) from error
            if is_distributed() and len(set(disk_groups(self.work))) > 1:
                raise DistillError(
                    f"The machines do not share {self.root}, from which each reads the others' models. Put "
                    "--output_dir on a shared disk; --teacher_cache_dir may be a local one."
                )
            if is_main_process():
                for leftover in (scratch, *self.student.glob(".export-*")):  # of a run that was killed
                    shutil.rmtree(leftover, ignore_errors=True)
            wait_for_everyone()
            scratch.mkdir(exist_ok=True)
            yield Path(cleanup.enter_context(TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def wait_for_everyone() -> None:
    if is_distributed():
        PartialState().wait_for_everyone()


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not any(FULL_DISK.search(str(each)) for each in causes(error)):
            raise
        raise DistillError(
            f"The disk of {folder} is full. Nothing is lost: free some space, and run the same command again."
        ) from error

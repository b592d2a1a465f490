"""Which of a job's processes see the same folder."""

import uuid
from pathlib import Path

from accelerate.utils import gather_object


def disk_groups(folder: Path) -> list[int]:
    """For each process, the first one whose folder of this name is the same. Every process must call this."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (mark := folder / f".mark-{uuid.uuid4().hex}").touch()
    try:
        marks = gather_object([mark.name])
        return gather_object([next(rank for rank, name in enumerate(marks) if (folder / name).exists())])
    finally:
        mark.unlink()

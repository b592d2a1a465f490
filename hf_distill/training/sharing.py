"""Passing cached rows between machines that share no disk, so that the teacher runs once for each row in all."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from hf_distill.disks import disk_groups
from hf_distill.teachers.cache import CachedTeacher

ROWS_AT_A_TIME = 64


def share_rows(caches: Sequence[CachedTeacher], folder: Path, process: int) -> None:
    """Every process must call this. The first one of each folder stores what those of other folders computed."""
    written = [cache.take_written() for cache in caches]
    groups = disk_groups(folder)
    if len(set(groups)) == 1:
        return
    parcels = [
        (number, names, keys[start : start + ROWS_AT_A_TIME])
        for number, by_names in enumerate(written)
        for names, keys in by_names.items()
        for start in range(0, len(keys), ROWS_AT_A_TIME)
    ]
    parcel: Any
    for _, parcel in zip_longest(range(max(gather_object([len(parcels)]))), parcels):
        own = parcel and (*parcel[:2], caches[parcel[0]].store(parcel[1]).read(parcel[2]))
        for group, sent in zip(groups, gather_object([own])):
            if sent and groups[process] == process and group != process:
                number, names, rows = sent
                caches[number].store(names).write(rows)

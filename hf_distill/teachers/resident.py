"""The cache's rows on the training device, so that a step reads no file and uploads no target."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from hf_distill.calling import on_device

type Row = dict[str, Tensor]

SHARE_TAKEN, SHARE_LEFT_FREE = 0.1, 0.5
"""Of the device's memory. Training comes first, and its longest batch may be yet to come."""
MOST_ROWS = 2_000_000
"""Each row also costs the host about a kilobyte."""


class ResidentRows:
    """Keeps rows until its room is used up. On a CPU it keeps none: the system caches the file itself."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rows: dict[tuple[frozenset[str], bytes], Row] = {}
        self.size = 0

    def read(self, names: frozenset[str], keys: Iterable[bytes]) -> dict[bytes, Row]:
        return {key: row for key in keys if (row := self.rows.get((names, key))) is not None}

    def move(self, names: frozenset[str], rows: Mapping[bytes, Row], keep: bool) -> Mapping[bytes, Row]:
        """The same rows on the device, each output in one transfer."""
        if self.device.type == "cpu" or not rows:
            return rows
        moved: dict[bytes, Row] = {key: {} for key in rows}
        size = 0
        for name in names:
            parts = [row[name] for row in rows.values()]
            joined = on_device(torch.cat(parts), self.device)
            size += joined.nbytes
            for row, part in zip(moved.values(), joined.split([len(part) for part in parts])):
                row[name] = part
        free, total = device_memory(self.device)
        has_room = self.size + size <= SHARE_TAKEN * total and free >= SHARE_LEFT_FREE * total
        if keep and has_room and len(self.rows) < MOST_ROWS:
            self.size += size
            self.rows |= {(names, key): row for key, row in moved.items()}
        return moved


def device_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    return torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)

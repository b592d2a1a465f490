"""A cache in front of a live teacher, so that it runs once for each distinct input."""

from collections.abc import Callable

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hf_distill.models import on_device
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.teachers.base import Teacher, is_hidden
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.resident import ResidentRows, Row
from hf_distill.teachers.store import RowStore
from hf_distill.teachers.watch import ChangeWatch

FORMAT_VERSION = 1


class CachedTeacher(Teacher):
    """Rows are keyed on the teacher's content and on the unpadded tensors that it would receive.

    So a row that a collator masks or crops at random can never be paired with a stale target.
    """

    def __init__(self, live: LiveTeacher, content: str, open_store: Callable[[str], RowStore], auto: bool) -> None:
        self.live, self.content, self.open_store, self.auto = live, content, open_store, auto
        # Under mixed precision, 16 bits halve the disk used and lose no more than the forward pass did.
        self.hidden_dtype = torch.float32 if live.dtype == torch.float32 else torch.bfloat16
        self.stores: dict[frozenset[str], RowStore] = {}
        self.writing = True
        self.epochs = self.hits = self.misses = 0
        self.has_room = True
        self.resident = ResidentRows(live.device)
        self.watch = ChangeWatch(live.model, live.device)

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        if self.watch.changed():
            return self.live(batch, names)
        real = real_tokens(batch).cpu()
        keys = _row_keys(batch, real)
        store = self._store(names)
        rows = self.resident.read(names, keys)
        stored = {key: safetensors.torch.load(value) for key, value in store.read(set(keys) - rows.keys()).items()}
        self.hits += len(rows) + len(stored)
        if missing := {key: index for index, key in enumerate(keys) if key not in rows and key not in stored}:
            self.misses += len(missing)
            fresh = dict(zip(missing, self._compute(batch, real, list(missing.values()), names)))
            # Asked again, since from a GPU the first answer may be a step old.
            if self.writing and not self.watch.changed():
                self.has_room = store.write({key: safetensors.torch.save(row) for key, row in fresh.items()})
            stored |= fresh
        rows |= self.resident.move(names, stored, keep=self.writing)
        return {name: _collate([rows[key][name] for key in keys], name, real) for name in names}

    @property
    def is_storing(self) -> bool:
        """Whether a row that is computed now is there the next time."""
        return self.writing and self.has_room and not self.watch.changed()

    def end_epoch(self) -> None:
        self.epochs += 1
        if self.auto and self.epochs >= 2 and self.misses > self.hits:
            self.writing = False
        self.hits = self.misses = 0

    def _store(self, names: frozenset[str]) -> RowStore:
        if names not in self.stores:
            identity = repr((FORMAT_VERSION, self.content, self.live.dtype, sorted(names)))
            self.stores[names] = self.open_store(xxhash.xxh3_128_hexdigest(identity.encode()))
        return self.stores[names]

    def _compute(self, batch: Batch, real: Tensor, indices: list[int], names: frozenset[str]) -> list[Row]:
        outputs = self.live({name: value[indices] for name, value in batch.items()}, names)
        stored = {
            name: value.to("cpu", self.hidden_dtype if is_hidden(name) else None) for name, value in outputs.items()
        }
        return [
            {name: value[row][real[index]] if is_hidden(name) else value[row] for name, value in stored.items()}
            for row, index in enumerate(indices)
        ]


def _row_keys(batch: Batch, real: Tensor) -> list[bytes]:
    arrays = {name: batch[name].cpu().numpy() for name in sorted(batch)}
    keys = []
    for index, mask in enumerate(real.numpy()):
        # Padding on the left shifts every position, which changes the outputs of many models.
        digest = xxhash.xxh3_128(b"%d" % mask.argmax())
        for name, array in arrays.items():
            values = array[index][mask] if array.shape[:2] == real.shape else array[index]
            digest.update(name.encode() + values.tobytes())
        keys.append(digest.digest())
    return keys


def _collate(rows: list[Tensor], name: str, real: Tensor) -> Tensor:
    if not is_hidden(name):
        return torch.stack(rows)
    # By position, not by mask: a device would have to tell the host how many tokens a mask picks.
    positions = on_device(real.flatten().nonzero().squeeze(1), rows[0].device)
    padded = rows[0].new_zeros(real.numel(), rows[0].shape[-1]).index_copy_(0, positions, torch.cat(rows))
    return padded.view(*real.shape, -1).float()

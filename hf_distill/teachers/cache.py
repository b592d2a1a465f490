"""A cache in front of a live teacher, so that it runs once for each distinct input."""

from collections.abc import Callable

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hf_distill.calling import on_device
from hf_distill.features.capture import is_feature
from hf_distill.tasks.base import Batch, Task, real_tokens
from hf_distill.teachers.base import Teacher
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
        self.watch = ChangeWatch(live.model, live.own_device)
        self.written: dict[frozenset[str], list[bytes]] | None = None
        """The keys of new rows, while other machines may want those."""

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        if self.watch.changed():
            return self.live(batch, names)
        padding = _Padding(self.live.task, {name: value.cpu() for name, value in batch.items()})
        keys = padding.row_keys()
        store = self.store(names)
        rows = self.resident.read(names, keys)
        stored = {key: safetensors.torch.load(value) for key, value in store.read(set(keys) - rows.keys()).items()}
        self.hits += len(rows) + len(stored)
        if missing := {key: index for index, key in enumerate(keys) if key not in rows and key not in stored}:
            self.misses += len(missing)
            fresh = dict(zip(missing, self._compute(batch, padding, list(missing.values()), names)))
            # Asked again, since from a GPU the first answer may be a step old.
            if self.writing and not self.watch.changed():
                self.has_room = store.write({key: safetensors.torch.save(row) for key, row in fresh.items()})
                if self.written is not None:
                    self.written.setdefault(names, []).extend(fresh)
            stored |= fresh
        rows |= self.resident.move(names, stored, keep=self.writing)
        return {name: padding.restored(name, [rows[key][name] for key in keys]) for name in names}

    @property
    def is_storing(self) -> bool:
        """Whether a row that is computed now is there the next time."""
        return self.writing and self.has_room and not self.watch.changed()

    def take_written(self) -> dict[frozenset[str], list[bytes]]:
        written, self.written = self.written or {}, None
        return written

    def end_epoch(self) -> None:
        self.epochs += 1
        if self.auto and self.epochs >= 2 and self.misses > self.hits:
            self.writing = False
        self.hits = self.misses = 0

    def store(self, names: frozenset[str]) -> RowStore:
        if names not in self.stores:
            identity = repr((FORMAT_VERSION, self.content, self.live.dtype, sorted(names)))
            self.stores[names] = self.open_store(xxhash.xxh3_128_hexdigest(identity.encode()))
        return self.stores[names]

    def _compute(self, batch: Batch, padding: _Padding, indices: list[int], names: frozenset[str]) -> list[Row]:
        outputs = self.live({name: value[indices] for name, value in batch.items()}, names)
        stored = {
            name: each.to("cpu", self.hidden_dtype if is_feature(name) else None) for name, each in outputs.items()
        }
        return [
            {name: padding.removed(name, value[row], index) for name, value in stored.items()}
            for row, index in enumerate(indices)
        ]


class _Padding:
    """Where a batch is padded, in its inputs and in the teacher's outputs."""

    def __init__(self, task: Task, batch: Batch) -> None:
        self.task, self.batch = task, batch
        self.tokens = real_tokens(batch) if "input_ids" in batch else None
        self.outputs, self.states = task.output_mask(batch), task.state_mask(batch)

    def row_keys(self) -> list[bytes]:
        arrays = {name: self.batch[name].numpy() for name in sorted(self.batch)}
        masks = {name: self.outputs if name in self.task.derived_keys else self.tokens for name in arrays}
        real = {n: mask.numpy() for n, mask in masks.items() if mask is not None and mask.shape == arrays[n].shape[:2]}
        keys = []
        for index in range(len(arrays[self.task.main_input])):
            # Padding on the left shifts every position, which changes the outputs of many models.
            digest = xxhash.xxh3_128(b"%d" % (real["input_ids"][index].argmax() if real else 0))
            for name, array in arrays.items():
                values = array[index][real[name][index]] if name in real else array[index]
                digest.update(name.encode() + values.tobytes())
            keys.append(digest.digest())
        return keys

    def removed(self, name: str, row: Tensor, index: int) -> Tensor:
        mask = self._mask(name, row)
        return row.contiguous() if mask is None else row[mask[index]]

    def restored(self, name: str, rows: list[Tensor]) -> Tensor:
        if (mask := self._mask(name, rows[0])) is None:
            return torch.stack(rows).float()
        # By position, not by mask: a device would have to tell the host how many tokens a mask picks.
        positions = on_device(mask.flatten().nonzero().squeeze(1), rows[0].device)
        padded = rows[0].new_zeros(mask.numel(), *rows[0].shape[1:]).index_copy_(0, positions, torch.cat(rows))
        return padded.view(*mask.shape, *padded.shape[1:]).float()

    def _mask(self, name: str, row: Tensor) -> Tensor | None:
        return self.outputs if name in self.task.output_names else self.states if row.ndim == 2 else None

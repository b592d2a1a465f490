"""A cache in front of a live teacher, so that it runs once for each distinct input."""

from collections.abc import Callable

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hf_distill.tasks.base import Batch
from hf_distill.teachers.base import Teacher, is_hidden
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.store import RowStore

FORMAT_VERSION = 1

Row = dict[str, Tensor]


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
        self.parameters = list(live.model.parameters())
        self.initial_state = self._state()
        self.changed = False

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Tensor]:
        self.changed = self.changed or self._state() != self.initial_state
        if self.changed:
            return self.live(batch, names)
        tokens = batch["attention_mask"] if "attention_mask" in batch else torch.ones_like(batch["input_ids"])
        real = tokens.bool().cpu()
        keys = _row_keys(batch, real)
        store = self._store(names)
        rows = {key: safetensors.torch.load(value) for key, value in store.read(set(keys)).items()}
        self.hits += len(rows)
        if missing := {key: index for index, key in enumerate(keys) if key not in rows}:
            self.misses += len(missing)
            fresh = dict(zip(missing, self._compute(batch, real, list(missing.values()), names)))
            if self.writing:
                store.write({key: safetensors.torch.save(row) for key, row in fresh.items()})
            rows |= fresh
        return {name: _collate([rows[key][name] for key in keys], name, real, self.live.device) for name in names}

    def end_epoch(self) -> None:
        self.epochs += 1
        if self.auto and self.epochs >= 2 and self.misses > self.hits:
            self.writing = False
        self.hits = self.misses = 0

    def _state(self) -> tuple[object, ...]:
        """A sign of a changing teacher that is cheap enough for every step.

        Updates through `.data`, as in a moving average, leave the version counters alone; the sample shows those.
        """
        sample = [value.detach().reshape(-1)[:64].tolist() for value in self.parameters[-2:]]
        return [value._version for value in self.parameters], sample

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


def _collate(rows: list[Tensor], name: str, real: Tensor, device: torch.device) -> Tensor:
    if not is_hidden(name):
        return torch.stack(rows).to(device)
    padded = rows[0].new_zeros(*real.shape, rows[0].shape[-1])
    padded[real] = torch.cat(rows)
    return padded.to(device).float()

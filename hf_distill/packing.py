"""Running a padded batch as fewer, fuller rows, in which no example sees another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

PACKABLE = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2")
"""Each is tested to keep apart the examples of a row, given positions that restart and no mask."""
MOST_ROWS_KEPT = 0.8


def can_pack(model: Any) -> bool:
    config = model.config
    is_causal = getattr(config, "is_causal", True) and type(model).__name__.endswith(("CausalLM", "LMHeadModel"))
    return is_causal and config.model_type in PACKABLE and config._attn_implementation in ("sdpa", "eager")


@contextmanager
def packing(body: Any) -> Iterator[None]:
    """The model's body still returns a state for each position of the padded batch, and nothing else of use."""
    places: list[Tensor] = []

    def pack(_body: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids, mask = args[0] if args else kwargs["input_ids"], kwargs.get("attention_mask")
        if mask is None or kwargs.get("use_cache") is not False or kwargs.get("token_type_ids") is not None:
            return None
        width, real = ids.shape[1], mask.bool()
        starts, rows = _first_fit(mask.sum(1).tolist(), width)
        if rows > MOST_ROWS_KEPT * len(ids) or kwargs.get("position_ids") is not None or not real[:, 0].all():
            return None
        positions = torch.arange(width, device=ids.device).expand_as(ids)
        places.append((ids.new_tensor(starts)[:, None] + positions) * real)
        packed = ids.new_zeros(2, rows * width)  # a filler has the position 0, and so is an example of its own
        packed[:, places[0][real]] = torch.stack([ids[real], positions[real]])
        ids, positions = packed.view(2, rows, width)
        changed = kwargs | {"attention_mask": None, "position_ids": positions}
        return ((ids, *args[1:]), changed) if args else (args, changed | {"input_ids": ids})

    def unpack(_body: Any, _args: Any, outputs: Any) -> None:
        if places:
            outputs["last_hidden_state"] = outputs["last_hidden_state"].flatten(0, 1)[places.pop()]

    with body.register_forward_pre_hook(pack, with_kwargs=True), body.register_forward_hook(unpack):
        yield


def _first_fit(lengths: Sequence[int], width: int) -> tuple[list[int], int]:
    """Where each example starts in the flattened rows, and how many rows there are. The longest are placed first."""
    starts, filled = [0] * len(lengths), list[int]()
    for example in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        row = next((row for row, used in enumerate(filled) if used + lengths[example] <= width), len(filled))
        filled += [0] * (row == len(filled))
        starts[example] = row * width + filled[row]
        filled[row] += lengths[example]
    return starts, len(filled)

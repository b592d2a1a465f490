"""Calling any model: the inputs that it reads, how long they may be, and where and in what precision it runs."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel

from hf_distill.errors import DistillError, listed

POSITIONAL = frozenset({"input_ids", "pixel_values"})
"""What a module reads whose `forward` names no input of transformers, as `forward(self, x)` does."""
NO_LIMIT = 1_000_000
"""In tokens. A tokenizer without a limit states one of 1e30, which no 64-bit integer holds."""


def within_peft(model: Any) -> Any:
    """The model that a `PeftModel` wraps, adapters and all. Any other is returned as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def input_names(model: Any) -> frozenset[str] | None:
    """The inputs that a model's `forward` reads; None for a user's module that takes any keyword."""
    model = within_peft(model)
    parameters = inspect.signature(model.forward).parameters.values()
    # The models of transformers 5 take any keyword too, but only to ignore it.
    if not isinstance(model, PreTrainedModel) and any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    names = frozenset(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
    if names & POSITIONAL or isinstance(model, PreTrainedModel):
        return names
    if sum(each.default is each.empty for each in parameters) > 1:
        raise DistillError(
            f"{type(model).__name__}.forward takes {listed(sorted(names))}. Name its parameters as a tokenizer names "
            "its outputs: input_ids, attention_mask."
        )
    return POSITIONAL


def call(model: Any, inputs: Mapping[str, Any], names: frozenset[str] | None, **options: Any) -> Any:
    """Run a model, or DDP's wrapper of one, on those of the inputs that it reads."""
    known = only(inputs, names)
    return as_outputs(model(*known.values()) if names is POSITIONAL else model(**known, **options))


def only(inputs: Mapping[str, Any], names: frozenset[str] | None) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if names is None or name in names}


def on_device(tensors: Any, device: torch.device) -> Any:
    """A tensor, or those of a batch, queued for the device. A plain `to` would wait for all work before it."""
    return send_to_device(tensors, device, non_blocking=device.type != "cpu")


def as_outputs(returned: Any) -> Any:
    """Let a user's module return bare logits, or those of an answer's start and end."""
    if isinstance(returned, tuple):
        if len(returned) != 2 or getattr(returned[1], "shape", None) != returned[0].shape:
            raise DistillError("A model returned a tuple. Return the logits alone, or a dict that has them.")
        returned = torch.stack(returned, -1)
    return {"logits": returned} if isinstance(returned, torch.Tensor) else returned


def length_limit(model: nn.Module, tokenizer: Any, asked: int | None = None) -> int:
    """The most tokens that the model can read, or `asked` if that is fewer."""
    # The third is a sentence model's own limit.
    limits = [tokenizer.model_max_length, asked, getattr(getattr(model, "config", None), "max_seq_length", None)]
    return int(min(limit for limit in [*limits, position_limit(model), NO_LIMIT] if limit))


def position_limit(model: nn.Module) -> int | None:
    """RoBERTa and its relatives number positions from just past the padding index."""
    positions: int | None = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    tables = [module for name, module in model.named_modules() if name.endswith("position_embeddings")]
    padding = getattr(tables[0], "padding_idx", None) if tables else None
    return positions - padding - 1 if positions and padding is not None else positions


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Run in `dtype`; float32 turns off any autocast that is already on."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Recent GPUs prefer it, and it builds a plan for each new shape: each length of batch, each written token."""
    cuda: Any = torch.backends.cuda
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)

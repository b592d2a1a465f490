"""Every difference between transformers 4.57 and 5, apart from the two export back ends."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5

EXPORT_BACKEND = "with_transformers" if TRANSFORMERS_5 else "with_optimum"

GROUP_BY_LENGTH: dict[str, Any] = (
    {"train_sampling_strategy": "group_by_length"} if TRANSFORMERS_5 else {"group_by_length": True}
)

# Version 5 would write the key names of the original checkpoint (`LayerNorm.gamma`). The Trainer loads
# checkpoints by raw key, so resuming would skip those weights with no more than a warning.
SAVE_OPTIONS: dict[str, Any] = {"save_original_format": False} if TRANSFORMERS_5 else {}

if not TRANSFORMERS_5:
    # With several processes on a CPU, version 4 resumes the optimizer onto "cpu:0", which `torch.load` does not know.
    torch.serialization.register_package(1000, lambda _: None, lambda data, device: data if device == "cpu:0" else None)


def warmup(ratio: float) -> dict[str, Any]:
    """The training argument that warms up over this share of the steps."""
    return {"warmup_steps" if TRANSFORMERS_5 else "warmup_ratio": ratio}


def recomputes_activations(model: Any) -> bool:
    """Whether checkpointing is on, which runs a layer's forward pass again during the backward pass."""
    newer = hasattr(type(model), "is_activation_checkpointing")
    return getattr(model, "is_activation_checkpointing" if newer else "is_gradient_checkpointing", False)


def recompute_without_reentry(args: Any, model: Any) -> None:
    """Under the checkpointing that version 4 defaults to, hooks, and layers after frozen ones, get no gradient."""
    if not TRANSFORMERS_5:
        args.gradient_checkpointing_kwargs = {**(args.gradient_checkpointing_kwargs or {}), "use_reentrant": False}
        if recomputes_activations(model):
            model.gradient_checkpointing_enable(args.gradient_checkpointing_kwargs)


def expanded_mask(mask: torch.Tensor, model_type: str) -> torch.Tensor:
    """A padding mask in the form that an encoder hands to `sdpa` attention without looking at its values."""
    if TRANSFORMERS_5:
        return mask[:, None, None, :].bool()
    return mask if model_type == "distilbert" else mask[:, None, :]  # version 4's DistilBERT has no such form


@contextmanager
def traceable_masks() -> Iterator[None]:
    """Version 4 builds a decoder's mask under `vmap`, which the tracer cannot follow."""
    if TRANSFORMERS_5:
        yield
        return
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = _broadcast_mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]  # only the override


def _broadcast_mask(
    cache_position: torch.Tensor, mask_function: Any, attention_mask: torch.Tensor, dtype: torch.dtype, **_: Any
) -> torch.Tensor:
    """What eager attention adds to its scores, for a pass without a cache."""
    allowed = mask_function(0, 0, cache_position[:, None], cache_position) & attention_mask[:, None, None, :]
    return (~allowed).to(dtype) * torch.finfo(dtype).min


def rope_settings(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}


def cache_keyword(model: Any) -> str:
    """The name under which a model takes its key-value cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

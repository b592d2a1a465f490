"""Running a model that generates text: without building its logits, and to write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, LogitsProcessorList

from hf_distill.calling import autocast, without_cudnn_attention
from hf_distill.errors import DistillError, not_finite
from hf_distill.losses.chunked import TokenLogits
from hf_distill.serving.generating import NO_TOKEN
from hf_distill.serving.sequences import Sampling

HEAD_TOLERANCE = 0.02

_heads_checked: WeakSet[nn.Module] = WeakSet()


def finished(model: Any, projected: Tensor) -> Tensor:
    """What stock models do to their logits after the projection: add to them, scale them or cap them."""
    logits, config = projected.float(), model.config.get_text_config()
    if (bias := getattr(model, "final_logits_bias", None)) is not None:
        logits = logits + bias
    if getattr(config, "logit_scale", None) and config.model_type.startswith("cohere"):
        logits = logits * config.logit_scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None):
        logits = (logits / cap).tanh() * cap
    return logits


def projection(model: Any, dtype: torch.dtype, copy: bool = False) -> Callable[[Tensor], Tensor]:
    """From last hidden states to logits. The weights are cast once, and not for each chunk."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and not head.weight.is_meta:
        weight, bias = (each if each is None else each.to(dtype, copy=copy) for each in (head.weight, head.bias))
        return lambda states: finished(model, functional.linear(states.to(weight), weight, bias))

    def through_the_module(states: Tensor) -> Tensor:  # an adapter's, or a quantized or offloaded one
        with autocast(states.device, dtype):
            return finished(model, head(states))

    return through_the_module


@dataclass
class _Head:
    """What the head saw in one forward pass."""

    states: Any = None
    project: Any = None
    first_output: Any = None


@contextmanager
def _first_position_only(model: Any) -> Iterator[_Head]:
    seen, head = _Head(), model.get_output_embeddings()

    def narrow(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        seen.states, kind = inputs[0], inputs[0].device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else seen.states.dtype
        # A sharded head is whole only while it runs.
        seen.project = projection(model, dtype, copy=torch.distributed.is_initialized() and torch.is_grad_enabled())
        return (seen.states[:, :1],)

    def record(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        seen.first_output = output.detach().clone()

    with head.register_forward_pre_hook(narrow), head.register_forward_hook(record):
        yield seen


def with_lazy_logits(run: Callable[[], Any], model: Any, scored: Tensor) -> Any:
    """The outputs of a forward pass, with `TokenLogits` in the place of the logits."""
    with _first_position_only(model) as seen:
        outputs = run()
    first = outputs["logits"]
    if model not in _heads_checked:
        _check_head(model, seen, first.detach())
    states = seen.states
    if torch.distributed.is_initialized():  # the wrappers start their backward pass from what the model returned
        states = states + 0 * first[..., :1].to(states)
    outputs["logits"] = TokenLogits(states, scored.to(states.device), seen.project, first.shape[-1])
    return outputs


def _check_head(model: Any, seen: _Head, first: Tensor) -> None:
    ours = None if seen.first_output is None else finished(model, seen.first_output).to(first.device)
    if ours is None or ours.shape != first.shape or (ours - first).abs().max() > HEAD_TOLERANCE * first.abs().max():
        raise DistillError(
            f"A {type(model).__name__} makes its logits in a way that hf_distill does not know, so they cannot be "
            "computed in chunks. Use a model whose logits are its output embeddings' own, scaled or capped."
        )
    _heads_checked.add(model)


@contextmanager
def _plain_decoding(model: Any) -> Iterator[None]:
    """`generate` takes whatever it is not told from the checkpoint, such as beams and banned n-grams."""
    settings = vars(model.generation_config)  # in place, since an adapter's wrapper shares it with the model
    own = dict(settings)
    settings |= vars(GenerationConfig())
    try:
        yield
    finally:
        settings.clear()
        settings |= own


def _checked(_ids: Tensor, logits: Tensor) -> Tensor:
    """Of NaN, greedy writing would make a text without a word of warning, and sampling would crash a GPU."""
    if not logits.amax(-1).isfinite().all():
        raise not_finite("The logits of a model that is writing")
    return logits


@torch.no_grad()
@without_cudnn_attention()
def write(
    model: Any,
    prompts: Mapping[str, Tensor],
    sampling: Sampling,
    settings: Mapping[str, Any],
    banned: Sequence[int] = (),
) -> Tensor:
    """Each row's new tokens, with the one that stopped it, padded with `NO_TOKEN`. A decoder's rows end in step."""
    ids, stops = prompts["input_ids"], [] if sampling.never_stops else settings["stop_ids"]
    start = ids.new_tensor(settings["start_ids"]).expand(len(ids), -1) if settings["start_ids"] else ids
    count = min(sampling.max_new_tokens, settings["context"] - start.shape[1])
    options: dict[str, Any] = {"do_sample": bool(sampling.temperature), "suppress_tokens": list(banned) or None}
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or 0}
    if settings["start_ids"]:
        options |= {"decoder_input_ids": start, "decoder_start_token_id": settings["start_ids"][0]}
    # The least number of tokens is no way to go on: it would also change which ones are chosen.
    options |= {"eos_token_id": stops or [NO_TOKEN], "pad_token_id": settings["pad_token_id"]}
    options["logits_processor"] = LogitsProcessorList([_checked])
    with torch.random.fork_rng(devices=[ids.device] if ids.is_cuda else []), _plain_decoding(model):
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)
        tokens = model.generate(**prompts, max_new_tokens=count, use_cache=True, **options)[:, start.shape[1] :]
    stopped = torch.isin(tokens, ids.new_tensor(stops)).long()
    return tokens.masked_fill(stopped.cumsum(1) > stopped, NO_TOKEN)

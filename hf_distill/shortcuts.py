"""Faster ways through a stock model that give the same logits and gradients. They last for one forward pass."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_distill.calling import within_peft
from hf_distill.compat import expanded_mask
from hf_distill.packing import can_pack, packing

LONGEST_FOR_PLAIN_ATTENTION = 256
"""Past this many tokens, the scores that plain attention keeps outweigh all other activations."""
FASTER_WITH_CHANNELS_LAST = ("resnet", "mobilenet_v1", "mobilenet_v2")
KNOWN_CODE = ("transformers.", "torch.nn.", "hf_distill.")
"""The last is the projectors, which are part of a student while it trains, and a sentence model's head."""


@dataclass(frozen=True)
class Anatomy:
    """Where an architecture keeps the parts of its last layer, by module name."""

    layers: str
    query: str | None
    after_attention: tuple[str, ...]
    """The modules at which the other tokens can be dropped, since nothing mixes tokens from there on."""


BERT = Anatomy("encoder.layer", "attention.self.query", ("attention.output",))
ANATOMIES = {
    **dict.fromkeys(("bert", "camembert", "electra", "ernie", "roberta", "xlm-roberta"), BERT),
    # Its query projection may be applied to the relative positions too.
    "deberta-v2": Anatomy("encoder.layer", None, ("attention.output",)),
    "distilbert": Anatomy("transformer.layer", "attention.q_lin", ("attention.out_lin", "sa_layer_norm")),
}
"""The architectures whose stock sequence classifier reads the first token alone."""


class Shortcuts:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.is_stock = _is_stock(model)
        self.anatomy = _anatomy(model) if self.is_stock else None
        self.reads_first_token = self.anatomy is not None and type(model).__name__.endswith("ForSequenceClassification")

    def can_skip(self, features: Iterable[str]) -> bool:
        """Whether the last layer's other tokens count neither for the head nor for these features."""
        last = str(getattr(getattr(self.model, "config", None), "num_hidden_layers", None))
        return self.reads_first_token and not any(
            kind == "module" or place == last for kind, _, place in (name.partition(".") for name in features)
        )

    def packed(self, features: Collection[str]) -> AbstractContextManager[None]:
        """For a loss that reads a language model's logits, and these features."""
        model = within_peft(self.model)
        is_known = type(model).__module__.startswith("transformers.") and can_pack(model)
        return packing(model.base_model) if is_known and not features else nullcontext()

    def channels_last(self) -> AbstractContextManager[Any]:
        """Not where a user's code reads the feature maps, since `view` cannot flatten them then."""
        is_faster = self.is_stock and self.model.config.model_type in FASTER_WITH_CHANNELS_LAST
        return self.model.base_model.register_forward_pre_hook(_channels_last) if is_faster else nullcontext()

    @contextmanager
    def taken(self, first_token_only: bool) -> Iterator[None]:
        """With `first_token_only`, the last layer's output is good for the head and for nothing else."""
        with ExitStack() as hooks:
            if self.anatomy is not None:
                encoder = self.model.base_model
                hooks.enter_context(encoder.register_forward_pre_hook(_expand_mask, with_kwargs=True))
                if first_token_only and self.reads_first_token:
                    last = encoder.get_submodule(self.anatomy.layers)[-1]
                    if self.anatomy.query is not None:
                        hooks.enter_context(_first_token_repeated(last.get_submodule(self.anatomy.query)))
                    for name in self.anatomy.after_attention:
                        hooks.enter_context(last.get_submodule(name).register_forward_pre_hook(_first_tokens))
            yield


@contextmanager
def attention_for_training(tokens: Tensor) -> Iterator[None]:
    """On a CPU in bf16, the backward pass of fused attention is several times slower than that of plain products."""
    with ExitStack() as kernel:
        if tokens.is_cpu and torch.is_autocast_enabled("cpu") and tokens.shape[-1] <= LONGEST_FOR_PLAIN_ATTENTION:
            kernel.enter_context(sdpa_kernel(SDPBackend.MATH))
            # In bf16, as eager attention would be. The switch holds for the CPU too, despite its name.
            before = cuda.fp16_bf16_reduction_math_sdp_allowed()  # type: ignore[no-untyped-call]
            kernel.callback(cuda.allow_fp16_bf16_reduction_math_sdp, before)
            cuda.allow_fp16_bf16_reduction_math_sdp(True)
        yield


def _is_stock(model: Any) -> bool:
    """False for a model that holds any code of its user's, such as a head that averages the tokens."""
    stock = all(type(each).__module__.startswith(KNOWN_CODE) for each in model.modules())
    # Accelerate replaces the whole model's `forward`, for mixed precision.
    patched = any("forward" in vars(each) for each in model.modules() if each is not model)
    return stock and not patched and type(model).__module__.startswith("transformers.")


def _anatomy(model: Any) -> Anatomy | None:
    # A causal mask, attention maps, a chunked feed-forward block and DeBERTa's convolution need the whole length.
    unusual = ("is_decoder", "output_attentions", "chunk_size_feed_forward", "conv_kernel_size")
    return None if any(getattr(model.config, name, 0) for name in unusual) else ANATOMIES.get(model.config.model_type)


def _channels_last(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.contiguous(memory_format=torch.channels_last) for each in inputs)


def _first_tokens(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each[:, :1] for each in inputs)


@contextmanager
def _first_token_repeated(module: nn.Module) -> Iterator[None]:
    """The module runs on the first token, and its caller still gets the length that it expects."""
    length = 0

    def narrow(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal length
        length = inputs[0].shape[1]
        return _first_tokens(module, inputs)

    def repeat(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        # A copy: on a view without strides, the backward pass of a CPU's fused attention is 25 times slower.
        return output.repeat(1, length, 1)

    with module.register_forward_pre_hook(narrow), module.register_forward_hook(repeat):
        yield


def _expand_mask(encoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """transformers asks a plain mask whether it has any padding, and that makes the host wait for the device."""
    mask = kwargs.get("attention_mask")
    if mask is None or mask.ndim != 2 or encoder.config._attn_implementation != "sdpa":
        return None
    return args, kwargs | {"attention_mask": expanded_mask(mask, encoder.config.model_type)}

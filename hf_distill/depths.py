"""How many layers a model has. For an encoder-decoder that means its decoder's, which run once for each token."""

from typing import Any

from torch import nn

DECODER_SETTINGS = ("num_decoder_layers", "decoder_layers")
RECURRENT_KINDS = {"linear_attention", "conv", "mamba"}


def depth_setting(config: Any) -> str:
    has_two_stacks = getattr(config, "is_encoder_decoder", False)
    return next((name for name in DECODER_SETTINGS if has_two_stacks and hasattr(config, name)), "num_hidden_layers")


def depth(model: Any) -> int:
    """The last index of a model's hidden states: its layers, or a CNN's stages. 0 for a plain module."""
    config = getattr(model, "config", None)
    return len(getattr(config, "depths", ())) or getattr(config, depth_setting(config), 0)


def states_field(outputs: Any) -> str:
    """Where a model's outputs have the hidden states of those layers."""
    return "decoder_hidden_states" if hasattr(outputs, "decoder_hidden_states") else "hidden_states"


def can_cut(model: Any) -> bool:
    config = getattr(model, "config", None)
    return hasattr(config, "num_hidden_layers") and not hasattr(config, "depths")


def recurrent_layers(model: Any) -> list[bool]:
    """For each layer of a config that names their kinds, whether it keeps a state in place of keys and values."""
    return [kind in RECURRENT_KINDS for kind in getattr(getattr(model, "config", None), "layer_types", None) or ()]


def layer_stacks(model: Any) -> dict[str, nn.ModuleList]:
    """The lists that have a module for each layer, by name."""
    sizes = {depth(model), getattr(getattr(model, "config", None), "num_hidden_layers", 0)}
    lists = {
        name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) in sizes
    }
    return {name: each for name, each in lists.items() if not name.startswith(tuple(f"{other}." for other in lists))}

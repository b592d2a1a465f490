"""A narrower copy of an encoder, which starts from its weights.

The states between the layers are projected onto their principal components. Of the heads and the feed-forward units,
those that add most to the states are kept, and the mean of all that is dropped goes into the biases.
"""

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_distill.calling import input_names, only
from hf_distill.errors import DistillError, listed
from hf_distill.tasks.base import Task, real_tokens

FEED_FORWARD = dict.fromkeys(("bert", "camembert", "electra", "ernie", "roberta", "xlm-roberta"), "intermediate_size")
FEED_FORWARD["distilbert"] = "hidden_dim"
"""The architectures that can be narrowed, each with its config's name for the feed-forward width."""
# The name of a layer that makes inner units, and that of the layer which reads them.
HEAD_READERS = {r"self\.(query|key|value)$": "output.dense", r"[qkv]_lin$": "out_lin"}
UNIT_READERS = {
    r"intermediate\.dense$": "output.dense",
    r"lin1$": "lin2",
    r"^(\w+\.pooler\.dense|pre_classifier)$": "classifier",
    r"^classifier\.dense$": "classifier.out_proj",
}
RANDOM_TEXTS, RANDOM_TOKENS = 128, 16


def narrow_config(model: Any, width: int | None, heads: int | None, feed_forward: int | None) -> Any:
    """By default each head keeps its size, and the feed-forward layer its ratio to the width."""
    config = copy.deepcopy(model.config)
    if config.model_type not in FEED_FORWARD:
        raise DistillError(
            f"A {type(model).__name__} cannot be narrowed; {listed(FEED_FORWARD)} can. Cut its layers alone."
        )
    inner, old = FEED_FORWARD[config.model_type], config.hidden_size
    limits = {"hidden_size": old, "num_heads": config.num_attention_heads, "intermediate_size": getattr(config, inner)}
    for (name, limit), asked in zip(limits.items(), (width, heads, feed_forward)):
        if asked is not None and not (isinstance(asked, int) and 1 <= asked <= limit):
            raise DistillError(f"{name} is {asked!r}, and the model's own is {limit}. Ask for 1 to {limit}.")
    width = width or old
    whole_heads = max(1, config.num_attention_heads * width // old)
    heads = heads or max(count for count in range(1, whole_heads + 1) if width % count == 0)
    if width % heads:
        raise DistillError(f"A width of {width} cannot be divided among {heads} heads. Use a multiple of {heads}.")
    if getattr(config, "embedding_size", None) == old:
        config.embedding_size = width
    setattr(config, inner, feed_forward or max(1, getattr(config, inner) * width // old))
    config.hidden_size, config.num_attention_heads = width, heads
    return config


@torch.no_grad()
def narrowed(model: Any, config: Any, task: Task, sample: Mapping[str, Any] | None) -> Any:
    """`sample` is a padded batch of typical texts. Random tokens stand in for it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        student = task.rebuild(model.eval(), config)
        given = sample or {"input_ids": torch.randint(config.vocab_size, (RANDOM_TEXTS, RANDOM_TOKENS))}
        batch = only({name: torch.as_tensor(each) for name, each in given.items()}, input_names(model.base_model))
        basis = _principal_components(model, batch, config.hidden_size)
    seen = _observe(model, batch, basis)
    theirs, ours = dict(model.named_modules()), dict(student.named_modules())
    inputs, outputs = _kept_units(model, ours, seen)

    shapes = {name: value.shape for name, value in student.state_dict().items()}
    student.load_state_dict({k: v for k, v in model.state_dict().items() if v.shape == shapes.get(k)}, strict=False)
    for name, new in reversed(ours.items()):  # the embeddings last, since an output layer may share them
        old = theirs.get(name)
        if isinstance(old, nn.Linear):
            _project_linear(old, new, seen.get(name), inputs.get(name, basis), outputs.get(name, basis))
        elif isinstance(old, nn.Embedding) and old.weight.shape != new.weight.shape:
            new.weight.copy_(old.weight @ basis)
        elif isinstance(old, nn.LayerNorm) and old.weight.shape != new.weight.shape and name in seen:
            new.weight.copy_(seen[name][0])
            new.bias.copy_(seen[name][1])
    return student


def _principal_components(model: Any, batch: Mapping[str, Tensor], width: int) -> Tensor:
    """Turned at random, so that each new feature has about the same spread, as a norm and int8 both want."""
    if width == model.config.hidden_size:
        return torch.eye(width)
    states = model.base_model(**batch, output_hidden_states=True).hidden_states
    spreads = [each[real_tokens(batch)].T.cov() for each in states]
    components = torch.linalg.eigh(sum(each / each.trace() for each in spreads)).eigenvectors[:, -width:]
    return components @ torch.linalg.qr(torch.randn(width, width)).Q


def _observe(model: Any, batch: Mapping[str, Tensor], basis: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """For a linear layer, its input's mean and spread. For a norm, the gain and bias that best stand in for it."""
    seen, real = {}, real_tokens(batch)

    def record(name: str, module: nn.Module, given: tuple[Tensor, ...], returned: Tensor) -> None:
        before = given[0][real] if given[0].ndim == 3 else given[0]
        if isinstance(module, nn.Linear):
            seen[name] = before.mean(0), before.std(0, correction=0)
        elif before.shape[-1] == len(basis):
            ours = nn.functional.layer_norm(before @ basis, basis.shape[1:])
            target = (returned[real] if returned.ndim == 3 else returned) @ basis
            centred = ours - ours.mean(0)
            gain = (centred * target).sum(0) / centred.square().sum(0).clamp(min=1e-12)
            seen[name] = gain, (target - gain * ours).mean(0)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        model(**batch)
    return seen


def _kept_units(
    model: Any, ours: Mapping[str, Any], seen: Mapping[str, tuple[Tensor, Tensor]]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By a layer's name, the matrix that picks its inputs, and the one that picks its outputs."""
    head_size = model.config.hidden_size // model.config.num_attention_heads
    inputs, outputs = {}, {}
    for readers, size in ((HEAD_READERS, head_size), (UNIT_READERS, 1)):
        for pattern, replacement in readers.items():
            for name in ours:
                if (reader := re.sub(pattern, replacement, name)) != name and reader in seen:
                    added = seen[reader][1].square() * model.get_submodule(reader).weight.square().sum(0)
                    groups = added.view(-1, size).sum(1).argsort(descending=True)
                    units = (groups[:, None] * size + torch.arange(size)).flatten()[: ours[name].out_features]
                    inputs[reader] = outputs[name] = torch.eye(len(added))[:, units]
    return inputs, outputs


def _project_linear(old: nn.Linear, new: Any, seen: tuple[Tensor, Tensor] | None, into: Tensor, out: Tensor) -> None:
    weight, bias = old.weight.data, 0 if old.bias is None else old.bias.data
    if (old.in_features, new.in_features) == into.shape:
        lost = torch.zeros(old.in_features) if seen is None else seen[0] - into @ (into.T @ seen[0])
        weight, bias = weight @ into, bias + weight @ lost
    if (old.out_features, new.out_features) == out.shape:
        weight, bias = out.T @ weight, bias @ out if isinstance(bias, Tensor) else bias
    new.weight.copy_(weight)
    if new.bias is not None:
        new.bias.copy_(bias)

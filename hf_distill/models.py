"""Loading `transformers` models and tokenizers, and the few facts that we need about any of them."""

import copy
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from hf_distill.console import quiet_libraries
from hf_distill.errors import DistillError, first_line

ModelSource = str | os.PathLike[str] | nn.Module

WEIGHT_FILES = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
)
VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)


def _load(loader: Any, source: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return loader.from_pretrained(os.fspath(source), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise DistillError(
            f"Cannot load {os.fspath(source)!r}. Check that it is a model's folder, or a Hub id that you can reach "
            f"(`hf auth login` for a private one). transformers said: {first_line(error)}"
        ) from error


def load_config(source: ModelSource) -> Any:
    return source.config if isinstance(source, nn.Module) else _load(AutoConfig, source)


def load_model(source: ModelSource, model_class: Any, **options: Any) -> Any:
    """Load a Hub id or a folder in fp32, whatever precision it was stored in. A model is returned as it is."""
    if isinstance(source, nn.Module):
        return source
    return _load(model_class, source, dtype=torch.float32, **options)


def load_tokenizer(source: ModelSource) -> Any | None:
    """The tokenizer stored beside a model, or None for a model that has none."""
    name = getattr(source, "name_or_path", "") if isinstance(source, nn.Module) else os.fspath(source)
    if isinstance(source, nn.Module) and not is_stored(name):
        return None
    # transformers 5 would make up a tokenizer of special tokens alone for a folder without a vocabulary.
    if os.path.isdir(name) and not any(Path(name, file).exists() for file in VOCABULARY_FILES):
        return None
    return _load(AutoTokenizer, name)


def is_stored(name: str) -> bool:
    """Whether a model's `name_or_path` leads to files on this machine."""
    return os.path.isdir(name) or hub_revision(name) is not None


def hub_revision(name: str) -> str | None:
    """The commit of `name` in the local Hub cache; None for a folder, or for a name that is not from the Hub."""
    if not name or os.path.exists(name):
        return None
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    return Path(cached).parent.name if isinstance(cached, str) else None


def can_download(name: str) -> bool:
    """Whether a model's weights are at hand, after fetching them if need be."""
    if os.path.isdir(name):
        return True
    for weights in ("model.safetensors", "pytorch_model.bin"):
        try:
            hf_hub_download(name, weights)
        except OSError:
            continue
        return True
    return False


def untrained_weights(model: nn.Module) -> list[str]:
    """The weights that the model's checkpoint lacked and that nothing has trained since.

    A loaded model does not remember which those were, so a doubtful one is compared with its checkpoint. One that
    differs from it was fine-tuned after loading, or built from a config, and lacks nothing.
    """
    if not (isinstance(model, PreTrainedModel) and is_stored(model.name_or_path)):
        return []
    weights, body = model.state_dict(), f"{model.base_model_prefix}."
    if any(value.any() for name, value in weights.items() if name.endswith("bias") and not name.startswith(body)):
        return []  # a new head's biases are all zero
    options = {"config": copy.deepcopy(model.config), "dtype": model.dtype, "ignore_mismatched_sizes": True}
    try:
        with quiet_libraries(), torch.random.fork_rng(devices=[]):
            stored, report = type(model).from_pretrained(
                model.name_or_path, local_files_only=True, output_loading_info=True, **options
            )
    except OSError:  # a config alone
        return []
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    missing = sorted([*report["missing_keys"], *mismatched])
    loaded = {name: value for name, value in stored.state_dict().items() if name not in missing}
    return missing if missing and all(torch.equal(value, weights[name].cpu()) for name, value in loaded.items()) else []


def input_names(model: Any) -> frozenset[str] | None:
    """The inputs that a model's `forward` reads; None for a user's module that takes any keyword."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    parameters = inspect.signature(model.forward).parameters.values()
    # The models of transformers 5 take any keyword too, but only to ignore it.
    if not isinstance(model, PreTrainedModel) and any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)


def only(inputs: Mapping[str, Any], names: frozenset[str] | None) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if names is None or name in names}


def as_outputs(returned: Any) -> Any:
    """Let a user's module return bare logits."""
    return {"logits": returned} if isinstance(returned, torch.Tensor) else returned


def length_limit(model: nn.Module, tokenizer: Any, asked: int | None = None) -> int:
    """The most tokens that the model can read, or `asked` if that is fewer."""
    limits = [tokenizer.model_max_length, asked]
    if positions := getattr(getattr(model, "config", None), "max_position_embeddings", None):
        # RoBERTa and its relatives number positions from just past the padding index.
        tables = [module for name, module in model.named_modules() if name.endswith("position_embeddings")]
        padding = getattr(tables[0], "padding_idx", None) if tables else None
        limits.append(positions if padding is None else positions - padding - 1)
    return int(min(limit for limit in [*limits, 1_000_000] if limit))


def fingerprint(model: Any) -> str:
    """A hash of all that decides a model's outputs. Where the model was loaded from is no part of it."""
    digest = xxhash.xxh3_128(type(model).__name__.encode())
    if config := getattr(model, "config", None):
        incidental = ("transformers_version", "architectures", "dtype", "use_cache")
        settings = {key: value for key, value in config.to_dict().items() if key not in incidental and key[0] != "_"}
        digest.update(repr(sorted(settings.items())).encode())
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Run in `dtype`; float32 turns off any autocast that is already on."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)

"""Loading and saving `transformers` models and tokenizers, and telling where one came from."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
import xxhash
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from hf_distill import ngrams  # noqa: F401, since importing it lets transformers load that student
from hf_distill.compat import SAVE_OPTIONS
from hf_distill.console import quiet_libraries
from hf_distill.errors import DistillError, causes, first_line
from hf_distill.serving.manifest import refuse_a_runs_folder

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

_remote_code_trusted = ContextVar("remote_code_trusted", default=False)


@contextmanager
def trusting_remote_code(trusted: bool) -> Iterator[None]:
    """Let the models that are loaded inside the block run code of their own. A job loads them again at each stage."""
    token = _remote_code_trusted.set(trusted or _remote_code_trusted.get())
    try:
        yield
    finally:
        _remote_code_trusted.reset(token)


def runs_its_own_code(model: nn.Module) -> bool:
    """Whether it was loaded with `trust_remote_code`, and made use of that."""
    return any(map(_is_own_code, model.modules()))


def _is_own_code(module: nn.Module) -> bool:
    return type(module).__module__.startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}.")


def load_stored(loader: Any, source: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return loader.from_pretrained(os.fspath(source), trust_remote_code=_remote_code_trusted.get(), **options)
    except (OSError, ValueError, SafetensorError, UnpicklingError) as error:
        refuse_a_runs_folder(Path(source))
        if any(isinstance(each, UnpicklingError) for each in causes(error)):
            raise DistillError(
                f"The pickled checkpoint of {os.fspath(source)!r} is damaged or holds more than weights, and loading "
                "it could run code. Get a copy of the model in safetensors."
            ) from error
        if "trust_remote_code" in str(error):
            raise DistillError(
                f"{os.fspath(source)!r} needs to run code of its own. If you trust it, pass --trust_remote_code, "
                "or load the model yourself and pass the object."
            ) from error
        raise DistillError(
            f"Cannot load {os.fspath(source)!r}. Check that it is a model's folder, or a Hub id that you can reach "
            f"(`hf auth login` for a private one). transformers said: {first_line(error)}"
        ) from error


def load_model(source: ModelSource, model_class: Any, **options: Any) -> Any:
    """Load a Hub id or a folder in fp32, whatever precision it was stored in. A model is returned as it is."""
    if isinstance(source, nn.Module):
        return source
    model = load_stored(model_class, source, **{"dtype": torch.float32} | options)
    if snapshot := _cached_snapshot(os.fspath(source)):
        model.config._commit_hash = snapshot.name  # as transformers 4 does; neither version saves it
    return model


def load_tokenizer(source: ModelSource) -> Any | None:
    """The tokenizer stored beside a model, or None for a model that has none."""
    name = getattr(source, "name_or_path", "") if isinstance(source, nn.Module) else os.fspath(source)
    try:
        tokenizer = load_stored(AutoTokenizer, name) if name else None
    except DistillError, TypeError, AttributeError:  # the last two are how transformers 4 meets a missing vocabulary
        if any(Path(_cached_snapshot(name) or name, file).exists() for file in VOCABULARY_FILES):
            raise
        return None
    # Without a vocabulary, transformers 5 makes up a tokenizer of special tokens alone, some of them twice.
    return (
        tokenizer
        if tokenizer is not None and len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) > 1
        else None
    )


def save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder, state_dict=weights, **SAVE_OPTIONS)
        if _is_own_code(model):  # transformers 4 leaves it out if a stock model has the same `model_type`
            custom_object_save(model, folder)
    else:  # copies, since safetensors refuses weights that share memory, as tied ones and a GPU's LSTM do
        own = {name: value.clone(memory_format=torch.contiguous_format) for name, value in weights.items()}
        safetensors.torch.save_file(own, folder / "model.safetensors", metadata={"format": "pt"})


def with_saved_weights(module: nn.Module, folder: Path) -> nn.Module:
    """A copy of a plain module on the CPU, with the weights that `save_model` wrote and without mixed precision."""
    fresh = copy.deepcopy(module).cpu()
    for added in ("forward", "_original_forward") if hasattr(fresh, "_original_forward") else ():  # by Accelerate
        delattr(fresh, added)
    try:
        fresh.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    except (OSError, RuntimeError) as error:
        raise DistillError(f"{folder} holds no weights of this {type(module).__name__}: {first_line(error)}") from error
    return fresh


def hub_origin(model: Any) -> tuple[str | None, str | None]:
    """The Hub id and commit that a model was loaded from, each None where it is not known."""
    name = getattr(model, "name_or_path", "")
    if os.path.exists(name):
        return None, None
    commit, snapshot = getattr(getattr(model, "config", None), "_commit_hash", None), _cached_snapshot(name)
    if commit is None and snapshot is not None and len(list(snapshot.parent.iterdir())) == 1:
        commit = snapshot.name
    return (name if commit or snapshot else None), commit


def _cached_snapshot(name: str) -> Path | None:
    """Where the local Hub cache keeps the main branch of `name`."""
    try:
        cached = try_to_load_from_cache(name, "config.json") if name and not os.path.exists(name) else None
    except ValueError:  # not the form of a Hub id
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def can_download(name: str) -> bool:
    """Whether a model's weights are at hand, after fetching them if need be."""
    if os.path.isdir(name):
        return True
    for weights in ("model.safetensors", "pytorch_model.bin"):
        try:
            hf_hub_download(name, weights)
        except Exception:  # the errors of a proxy or a timeout are the HTTP client's own, and no OSError
            continue
        return True
    return False


def untrained_weights(model: nn.Module) -> list[str]:
    """The weights that the model's checkpoint lacked and that nothing has trained since.

    A loaded model does not remember which those were, so a doubtful one is compared with its checkpoint. One that
    differs from it was fine-tuned after loading, or built from a config, and lacks nothing.
    """
    if not (isinstance(model, PreTrainedModel) and model.name_or_path):
        return []
    weights = model.state_dict()
    # Biases start at zero, and training leaves none there.
    moved = {name: bool(value.any()) for name, value in weights.items() if name.endswith("bias")}
    in_head = [name for name in moved if not name.startswith(f"{model.base_model_prefix}.")]
    if in_head and all(moved[name] for name in in_head):
        return []
    options = {"config": copy.deepcopy(model.config), "dtype": model.dtype, "ignore_mismatched_sizes": True}
    try:
        with quiet_libraries(), torch.random.fork_rng(devices=[]):
            stored, report = type(model).from_pretrained(
                model.name_or_path, local_files_only=True, output_loading_info=True, **options
            )
    except OSError, ValueError, AttributeError:  # the last is how transformers 4 meets a file that is not cached
        # The checkpoint is out of reach, as in another cache_dir, so go by the sight of a new head on a trained body.
        return [name for name in in_head if not moved[name]] if any(moved.values()) else []
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    missing = sorted([*report["missing_keys"], *mismatched])
    loaded = {name: value for name, value in stored.state_dict().items() if name not in missing}
    unchanged = len(loaded) > len(missing) and all(torch.equal(loaded[name], weights[name].cpu()) for name in loaded)
    return missing if unchanged else []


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


def adapter_state(model: nn.Module) -> str:
    """Which PEFT adapters are on, and how strongly. No weight or config tells that."""
    layers = [each for each in model.modules() if hasattr(each, "disable_adapters") and hasattr(each, "base_layer")]
    states = [(each.active_adapters, each.disable_adapters, getattr(each, "scaling", None)) for each in layers]
    return xxhash.xxh3_64_hexdigest(repr(states).encode()) if states else ""

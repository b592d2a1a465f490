"""The head that makes an encoder a sentence-transformers model, read and written in that library's files."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_distill.calling import NO_LIMIT
from hf_distill.errors import DistillError, first_line

HEAD = "sentence_head"
"""The name of the submodule, and of the config's entry that describes it."""
MODULES, SETTINGS, LIMITS = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
FILES = (MODULES, SETTINGS, LIMITS, "?_Pooling/config.json", "?_Dense/config.json", "?_Dense/model.safetensors")
# In the order in which several are joined, each with its key in the files that every release of the library reads.
POOLING = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
PASSED_ON = ("prompts", "similarity_fn_name", "truncate_dim")
"""Settings that only that library applies."""
MEAN = {"pooling": ["mean"], "dense": [], "normalize": False, "settings": {}}
IDENTITY = "torch.nn.modules.linear.Identity"


@dataclass
class SentenceOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    sentence_embedding: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class SentenceHead(nn.Module):
    def __init__(self, layout: Mapping[str, Any]) -> None:
        super().__init__()
        self.layout = layout
        self.dense = nn.ModuleList(nn.Linear(d["in_features"], d["out_features"], d["bias"]) for d in layout["dense"])
        self.activations = [getattr(nn, d["activation_function"].rpartition(".")[2])() for d in layout["dense"]]

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat(
            [_pooled(mode, states.float(), mask[..., None].float()) for mode in self.layout["pooling"]], -1
        )
        for linear, activation in zip(self.dense, self.activations):
            vectors = activation(linear(vectors))
        return nn.functional.normalize(vectors.float(), dim=-1) if self.layout["normalize"] else vectors


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        return (states * mask).sum(1) / mask.sum(1) ** (1 if mode == "mean" else 0.5)
    places = mask.cumsum(1) * mask
    weights = places if mode == "weightedmean" else places == (1 if mode == "cls" else places.amax(1, keepdim=True))
    return (states * weights).sum(1) / weights.sum(1)


def attach_head(model: Any, head: SentenceHead) -> Any:
    """The model keeps its class and its weights' names, and its output gains `sentence_embedding`."""
    if not hasattr(model, HEAD):
        model.register_forward_hook(_embed, with_kwargs=True)
    model.add_module(HEAD, head.to(model.device))
    setattr(model.config, HEAD, copy.deepcopy(head.layout))
    if getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)  # nothing reads it, and DDP would wait for its gradient
    return model


def _embed(model: Any, args: Any, kwargs: dict[str, Any], outputs: Any) -> SentenceOutput:
    states, mask = outputs[0], kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    mask = torch.ones_like(states[..., 0]) if mask is None else mask.flatten(1)
    return SentenceOutput(states, model.get_submodule(HEAD)(states, mask), getattr(outputs, "hidden_states", None))


def output_width(model: Any) -> int:
    layout = getattr(model.config, HEAD)
    return layout["dense"][-1]["out_features"] if layout["dense"] else model.config.hidden_size * len(layout["pooling"])


def stored_modules(source: str, surely: bool = False) -> list[tuple[str, str]]:
    """Each part's kind and folder. Unless asked `surely`, a Hub that is out of reach has none."""
    file = _file(source, MODULES, surely) if source else None
    return [(each["type"].rpartition(".")[2], each["path"]) for each in json.loads(file.read_bytes())] if file else []


def load_head(model: Any, source: str) -> Any:
    """The model with the head that is stored in a folder or a Hub repository."""
    modules = stored_modules(source)
    kinds = [kind for kind, _ in modules]
    dense = {path: _json(source, f"{path}/config.json") for kind, path in modules if kind == "Dense"}
    if kinds[: 2 + len(dense)] != ["Transformer", "Pooling", *["Dense"] * len(dense)] or {*kinds[2:]} - {
        "Dense",
        "Normalize",
    }:
        raise DistillError(f"{source!r} is made of {kinds}. Use a transformer with pooling, dense layers and a norm.")
    if any(each.get("use_residual") for each in dense.values()):
        raise DistillError(f"{source!r} has a dense layer with a residual connection. Use a model without one.")
    settings, limits, tokenizer = (_json(source, name) for name in (SETTINGS, LIMITS, "tokenizer_config.json"))
    lowers_more = limits.get("do_lower_case") and not tokenizer.get("do_lower_case")
    if settings.get("default_prompt_name") or lowers_more:
        raise DistillError(
            f"{source!r} changes each text before its tokenizer does, by a default prompt or by lower-casing. "
            "Save it without that, and change your texts instead."
        )
    _, pooling_folder = modules[1]
    pooling = _json(source, f"{pooling_folder}/config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, key in POOLING.items() if pooling.get(key)]
    if not modes:
        raise DistillError(f"Cannot read the pooling of {source!r} from {pooling_folder}. Check that it is complete.")
    keys = ("in_features", "out_features", "bias", "activation_function")
    layout = {
        "pooling": [modes] if isinstance(modes, str) else modes,
        "dense": [{key: each[key] for key in keys} for each in dense.values()],
        "normalize": "Normalize" in kinds,
        "settings": {key: settings[key] for key in PASSED_ON if settings.get(key)},
        **({} if pooling.get("include_prompt", True) else {"include_prompt": False}),
    }
    head = SentenceHead(layout)
    for linear, path in zip(head.dense, dense):
        if (file := _file(source, f"{path}/model.safetensors")) is None:
            raise DistillError(f"{source!r} has no {path}/model.safetensors. Save the model again, in safetensors.")
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in safetensors.torch.load_file(file).items()})
    # Newer releases keep the limit in their tokenizer alone.
    if (limit := limits.get("max_seq_length") or tokenizer.get("model_max_length", NO_LIMIT)) < NO_LIMIT:
        model.config.max_seq_length = limit
    return attach_head(model, head)


def save_head(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    layout = getattr(model.config, HEAD)
    kinds = ["Transformer", "Pooling", *["Dense"] * len(layout["dense"]), *["Normalize"] * layout["normalize"]]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    flags = {key: mode in layout["pooling"] for mode, key in POOLING.items()}
    in_their_order = layout["pooling"] == [mode for mode in POOLING if mode in layout["pooling"]]
    files: dict[str, Any] = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(kinds, paths))
        ],
        SETTINGS: {"__version__": {}, **layout["settings"]},
        LIMITS: {"max_seq_length": getattr(model.config, "max_seq_length", None), "do_lower_case": False},
        f"{paths[1]}/config.json": {"word_embedding_dimension": model.config.hidden_size}
        | {key: layout[key] for key in layout.keys() & {"include_prompt"}}
        | (flags if in_their_order else {"pooling_mode": layout["pooling"]}),
        **{f"{path}/config.json": each for path, each in zip(paths[2:], layout["dense"])},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    for index, path in enumerate(paths[2 : 2 + len(layout["dense"])]):
        prefix = f"{HEAD}.dense.{index}."
        own = {name.replace(prefix, "linear."): value for name, value in weights.items() if name.startswith(prefix)}
        safetensors.torch.save_file(own, folder / path / "model.safetensors")


def _json(source: str, name: str) -> Any:
    file = _file(source, name)
    return json.loads(file.read_bytes()) if file else {}


def _file(source: str, name: str, surely: bool = False) -> Path | None:
    if os.path.isdir(source):
        return path if (path := Path(source, name)).is_file() else None
    try:
        return Path(hf_hub_download(source, name))
    except EntryNotFoundError as error:  # also when the Hub cannot be asked
        statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in (error, error.__cause__)}
        if surely and statuses.isdisjoint({403, 404}) and try_to_load_from_cache(source, name) is None:
            raise DistillError(
                f"Cannot ask the Hub whether {source!r} has a {name}, which says how it pools. Run once with a "
                "connection, or give the model as a folder."
            ) from error
        return None
    except (OSError, ValueError) as error:
        raise DistillError(f"Cannot fetch {name} of {source!r}: {first_line(error)} Check your connection.") from error

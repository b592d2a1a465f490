"""A student that trains low-rank adapters (Hu et al. 2021, arXiv:2106.09685), and is saved without them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_distill import sentences
from hf_distill.calling import within_peft
from hf_distill.errors import DistillError
from hf_distill.tasks.base import Task


def check_adaptable(model: Any) -> None:
    import_peft()
    if not hasattr(model, "base_model") or not any(
        isinstance(each, nn.Linear | Conv1D) for each in model.base_model.modules()
    ):
        raise DistillError(
            f"Adapters go on the linear layers of a transformers model's body, and a {type(model).__name__} has none. "
            "Drop lora_rank."
        )


def with_lora(model: Any, rank: int) -> Any:
    """On every linear layer but the one that gives tokens their logits. A head without that one is trained whole."""
    peft, is_bare = import_peft(), model.base_model is model
    heads = [
        name
        for name, each in model.named_children()
        if (name == sentences.HEAD if is_bare else each is not model.base_model)
        and model.get_output_embeddings() not in {*each.modules()}
        and any(True for _ in each.parameters())
    ]
    excluded = [*heads, "pooler"] if is_bare else heads  # no loss reads that, and DDP would wait for its gradient
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=rf"({'|'.join(excluded)})(\..*)?" if excluded else None,
        modules_to_save=heads or None,
    )
    return peft.get_peft_model(copy.deepcopy(model), config)


def merged(model: Any, weights: dict[str, Tensor], task: Task) -> tuple[Any, dict[str, Tensor]]:
    """A plain model and its weights. Adapters alone would be lost with their base, which may be on no disk.

    A model without adapters stays as it is, and so does one whose base is quantized.
    """
    if (base := within_peft(model)) is model or getattr(model, "is_quantized", False):
        return model, weights
    with torch.random.fork_rng(devices=[]):
        # Built anew, since a sharded model cannot be copied.
        fresh = import_peft().get_peft_model(
            task.rebuild(base, copy.deepcopy(base.config)),
            copy.deepcopy(model.active_peft_config),
            model.active_adapter,
        )
    fresh.load_state_dict(weights)
    plain = fresh.merge_and_unload()
    return plain, plain.state_dict()


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise DistillError("Adapters need PEFT. Install hf_distill with its [lora] extra.") from error
    return peft

"""BART's and T5's classifiers pool at the end token, and refuse a batch whose rows have unequal numbers of it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

INNER_END = -1


def pooled_token(classifier: Any) -> int | None:
    config = getattr(classifier, "config", None)
    end = getattr(config, "eos_token_id", None)
    return end if getattr(config, "is_encoder_decoder", False) and isinstance(end, int) else None


@contextmanager
def one_end_in_each_row(model: nn.Module, inputs: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Inputs that give each row the answer it has alone, though a text spells the end token, as HTML's `</s>` does.

    The head sees only a row's last one. The others come as `INNER_END`, which the embeddings read as the end token.
    """
    end, ids = pooled_token(model), inputs.get("input_ids")
    if end is None or ids is None or len((ids == end).sum(1).unique()) == 1:
        yield inputs
        return

    def restore(_table: nn.Module, read: tuple[Tensor]) -> Tensor:
        return read[0].masked_fill(read[0] == INNER_END, end)

    so_far = (ids == end).cumsum(1)
    is_inner = (ids == end) & (so_far < so_far[:, -1:])
    tables = {each for name, each in model.named_modules(remove_duplicate=False) if name.endswith(".embed_tokens")}
    with ExitStack() as hooks:
        for table in tables:
            hooks.enter_context(table.register_forward_pre_hook(restore))
        yield {**inputs, "input_ids": ids.masked_fill(is_inner, INNER_END)} if tables else inputs

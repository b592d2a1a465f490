"""`tokenizer.json` on either line of tokenizers: the 0.x that transformers needs, or a serving image's 1.x."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

Encoder = Callable[[Sequence[Any]], list[Any]]
"""From texts or pairs to unpadded encodings, which have `ids`, `type_ids` and a length."""


def load_encoder(path: Path, max_length: int, truncation_side: str) -> Encoder:
    library: Any = tokenizers
    tokenizer = library.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        tokenizer.padding, tokenizer.truncation = None, library.Truncation(max_length, direction=truncation_side)
        return tokenizer.compile().encode_batch
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, direction=truncation_side)
    return tokenizer.encode_batch_fast

"""From texts to a model's inputs, on either line of tokenizers: the 0.x that transformers needs, or an image's 1.x."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from hf_distill.errors import DistillError
from hf_distill.texts import Text


def lasting_parts(definition: str | bytes) -> dict[str, Any]:
    """Of a `tokenizer.json`. Its padding and truncation only tell of the tokenizer's last call."""
    return {**json.loads(definition), "padding": None, "truncation": None}


class Tokens:
    """A row is anything with `ids`, `type_ids` and a length."""

    def __init__(self, definition: str, settings: Mapping[str, Any], whole: bool = False) -> None:
        """`definition` is the content of `tokenizer.json`. Texts that are kept `whole` come with their offsets."""
        library: Any = tokenizers
        self._definition = definition if whole else ""
        self.settings, self.max_length = settings, settings["max_length"]
        tokenizer, side = library.Tokenizer.from_str(definition), settings["truncation_side"]
        if hasattr(tokenizer, "compile"):
            if whole:
                raise DistillError(
                    f"This model answers with character offsets, which tokenizers {library.__version__} does not give. "
                    "Run `pip install 'tokenizers<1'`."
                )
            tokenizer.padding, tokenizer.truncation = None, library.Truncation(self.max_length, direction=side)
            self._encode = tokenizer.compile().encode_batch
            return
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if not whole:
            tokenizer.enable_truncation(self.max_length, direction=side)
        self._encode = tokenizer.encode_batch if whole else tokenizer.encode_batch_fast

    def encode(self, texts: Sequence[Text]) -> list[Any]:
        rows = self._encode(texts)
        if not all(map(len, rows)):
            raise DistillError("A text is empty, and this model's tokenizer makes no token of it. Leave it out.")
        return rows

    @cached_property
    def cutting(self) -> Tokens:
        """The same tokenizer, making one row of each text."""
        return Tokens(self._definition, self.settings) if self._definition else self

    def size(self, row: Any) -> int:
        return len(row)

    def real(self, row: Any) -> slice:
        """Where the row's own tokens are in a padded batch."""
        return slice(len(row)) if self.settings["padding_side"] == "right" else slice(-len(row), None)

    def feed(self, rows: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """The rows, padded as one batch."""
        ids, mask, segments = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        ids[:] = self.settings["pad_token_id"]
        for index, row in enumerate(rows):
            real = self.real(row)
            ids[index, real], mask[index, real] = row.ids, 1
            if self.settings["segment_ids"]:
                segments[index, real] = row.type_ids
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}


class Vocabulary:
    """Whole texts to ids, and back."""

    def __init__(self, definition: str) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._tokenizer, self._pieces = tokenizer, dict[int, str]()

    def ids(self, text: str, special: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def piece(self, token: int) -> str:
        """One token as it is spelt, even a special one."""
        if token not in self._pieces:
            self._pieces[token] = self._tokenizer.decode([token], skip_special_tokens=False)
        return self._pieces[token]

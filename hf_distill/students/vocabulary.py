"""A smaller vocabulary, since the embedding table is most of a small student's file."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn
from transformers import PreTrainedTokenizerFast

from hf_distill.errors import DistillError

TEXTS_AT_A_TIME = 1000
BYTE = re.compile("<0x[0-9A-F]{2}>")


def trim_vocabulary(model: Any, tokenizer: Any, texts: Iterable[str]) -> tuple[Any, Any]:
    """Copies of a model and its tokenizer, with only the tokens of `texts` and those that spell any other word.

    These texts keep their tokens, and so the model's answers. Any other word that the tokenizer could spell is
    spelt in smaller pieces, and never becomes the unknown token.
    """
    check_trimmable(model, tokenizer)
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    whole, pieces = Tokenizer.from_str(json.dumps(definition)), definition["model"]
    vocabulary, added = whole.get_vocab(), {each["content"] for each in definition["added_tokens"]}
    prefix = pieces.get("continuing_subword_prefix") or ""

    # RoBERTa numbers its positions from the padding index, which so has to stay where it is.
    tables = [each for name, each in model.named_modules() if name.endswith("position_embeddings")]
    used = {number for each in tables for number in range((getattr(each, "padding_idx", None) or 0) + 1)}
    for chunk in batched(texts, TEXTS_AT_A_TIME):
        used.update(number for encoding in whole.encode_batch(chunk) for number in encoding.ids)
    letters = _letters(whole, [token for token in vocabulary if token not in added], prefix)
    kept = {token for token, number in vocabulary.items() if number in used or token in added or BYTE.fullmatch(token)}
    kept |= letters.keys() & vocabulary.keys()
    if pieces["type"] == "BPE":  # its merges start from an alphabet, so it lacks no letter
        kept = _with_merged_parts(kept, pieces)
    missing = [] if pieces["type"] == "BPE" else sorted(letters.keys() - vocabulary.keys())
    tokens = sorted(kept, key=vocabulary.__getitem__) + missing
    numbers = {token: number for number, token in enumerate(tokens)}

    _renumber(definition, numbers)
    smaller = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition)),
        **{name: getattr(tokenizer, name) for name in ("model_max_length", "padding_side", "truncation_side")},
        **tokenizer.special_tokens_map,
        add_prefix_space=getattr(tokenizer, "add_prefix_space", False),
        model_input_names=tokenizer.model_input_names,
    )
    # A letter that had no token of its own starts as the mean of those that hold it.
    sources = [[token] if token in vocabulary else letters[token] for token in tokens]
    moved = {vocabulary[token]: numbers[token] for token in kept}
    return _with_rows(model, [[vocabulary[token] for token in each] for each in sources], moved), smaller


def can_trim(model: Any, tokenizer: Any) -> bool:
    if not hasattr(getattr(model, "config", None), "vocab_size") or model.get_output_embeddings() is not None:
        return False
    if getattr(model.config, "is_encoder_decoder", False):  # it has several tables
        return False
    pieces = tokenizer.backend_tokenizer.model
    return type(pieces).__name__ != "WordLevel" and not getattr(pieces, "end_of_word_suffix", None)


def check_trimmable(model: Any, tokenizer: Any) -> None:
    if not can_trim(model, tokenizer):
        raise DistillError(
            f"The vocabulary of this {type(model).__name__} cannot be trimmed: it has none or several, answers with "
            "it, or could not spell the words that were removed. Leave it whole."
        )


def _letters(tokenizer: Tokenizer, tokens: Iterable[str], prefix: str) -> dict[str, list[str]]:
    """The tokens of one character that spell all the others, each with the tokens that hold it."""
    holders = defaultdict(list)
    for token in tokens:
        for character in set(token.removeprefix(prefix) or token):
            holders[character].append(token)
    inner = {prefix + letter: each for letter, each in holders.items() if prefix and _joins(tokenizer, letter)}
    return holders | inner


def _joins(tokenizer: Tokenizer, letter: str) -> bool:
    """False for a mark or a Chinese character that always starts a word of its own."""
    text = tokenizer.normalizer.normalize_str(f"a{letter}") if tokenizer.normalizer else f"a{letter}"
    return tokenizer.pre_tokenizer is None or len(tokenizer.pre_tokenizer.pre_tokenize_str(text)) == 1


def _with_merged_parts(kept: set[str], pieces: dict[str, Any]) -> set[str]:
    parts, prefix = defaultdict[str, list[str]](list), pieces["continuing_subword_prefix"] or ""
    for first, second in pieces["merges"]:
        parts[first + second.removeprefix(prefix)] += [first, second]
    new = kept
    while new := {part for token in new for part in parts[token]} - kept:
        kept = kept | new
    return kept


def _renumber(definition: dict[str, Any], numbers: dict[str, int]) -> None:
    pieces = definition["model"]
    if pieces["type"] == "Unigram":
        scores, unknown = dict(pieces["vocab"]), pieces["unk_id"]
        pieces["unk_id"] = None if unknown is None else numbers[pieces["vocab"][unknown][0]]
        rarest = min(scores.values())
        pieces["vocab"] = [[token, scores.get(token, rarest)] for token in numbers]
    else:
        pieces["vocab"] = numbers
    if pieces["type"] == "BPE":
        prefix = pieces["continuing_subword_prefix"] or ""
        pieces["merges"] = [
            [first, second] for first, second in pieces["merges"] if first + second.removeprefix(prefix) in numbers
        ]
    for each in definition["added_tokens"]:
        each["id"] = numbers[each["content"]]
    after = definition["post_processor"] or {}
    for step in after.get("processors", [after]):
        for each in step.get("special_tokens", {}).values():
            each["ids"] = [numbers[token] for token in each["tokens"]]
        for name in step.keys() & {"cls", "sep"}:
            step[name][1] = numbers[step[name][0]]


def _with_rows(model: Any, sources: list[list[int]], moved: dict[int, int]) -> Any:
    """A copy whose embedding of each token is the mean of these rows. `moved` has the kept tokens' new numbers."""
    old = model.get_input_embeddings()
    rows = torch.stack([old.weight.data[each].mean(0) for each in sources])
    smaller = copy.deepcopy(model, {id(old.weight): nn.Parameter(rows)})  # not the table, since Gemma's scales its rows
    table = smaller.get_input_embeddings()
    table.num_embeddings, table.padding_idx = len(rows), moved.get(old.padding_idx)
    ids = {name: number for name, number in vars(model.config).items() if name.endswith("_token_id")}
    smaller.config.update({name: moved.get(number) for name, number in ids.items() if isinstance(number, int)})
    smaller.config.vocab_size = len(rows)
    return smaller

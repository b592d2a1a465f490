"""Finding the text behind a training example's tokens, for a teacher that has to tokenize it again."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, permutations
from typing import Any

import torch

from hf_distill.features.alignment import Tokenized
from hf_distill.tasks.base.groups import model_rows
from hf_distill.tasks.base.training import Example
from hf_distill.texts import join_words

OFFSETS = "offset_mapping"
USUAL_COLUMNS = (("question", "context"), ("text", "text_pair"), ("text",))
PROBES = ("Hello, WORLD! It's  12.5% naïve Café.", "NBA总决赛：第3场 😀", "Привет\tмир ﬁn")


def same_tokens(student: Any, teacher: Any, may_have_more: bool = False) -> bool:
    """Whether two tokenizers give the same ids. An equal vocabulary is not enough: one of them may lower-case.

    With `may_have_more`, one may have added tokens that the other lacks.
    """
    if student is teacher:
        return True
    ours, theirs = (each.get_vocab().items() for each in (student, teacher))
    added = {*student.get_added_vocab().items(), *teacher.get_added_vocab().items()} if may_have_more else set()
    if not (ours <= theirs or theirs <= ours) or (ours ^ theirs) - added:
        return False
    texts = list(PROBES)
    return bool(student(texts, texts[::-1])["input_ids"] == teacher(texts, texts[::-1])["input_ids"])


def find_text_columns(examples: Sequence[Example], tokenizer: Any) -> tuple[str, ...]:
    """The column of texts or words, or the pair of columns, that these examples were tokenized from; empty if gone."""
    rows = model_rows(examples)
    if not rows or "input_ids" not in rows[0]:
        return ()
    if OFFSETS in rows[0]:  # these may be windows, which no whole text is tokenized to
        for usual in USUAL_COLUMNS:
            if all(isinstance(rows[0].get(name), str) for name in usual):
                return usual
    texts = [name for name, value in rows[0].items() if isinstance(value, str)]
    takes_words = getattr(tokenizer, "add_prefix_space", True) or "Ġ" not in tokenizer.get_vocab()  # as RoBERTa's
    words = [name for name, value in rows[0].items() if takes_words and _is_words(value)]
    ids = [_real(row, "input_ids") for row in rows]
    for columns in (*permutations(texts + words, 1), *permutations(texts, 2)):
        if all(_encode(row, columns, tokenizer, len(own))["input_ids"] == [own] for row, own in zip(rows, ids)):
            return columns
    return ()


def texts_of(row: Example, columns: Sequence[str]) -> list[str]:
    return [join_words(row[name])[0] if isinstance(row[name], list) else row[name] or "" for name in columns]


def as_tokenized(row: Example, columns: Sequence[str], tokenizer: Any, length: int) -> Tokenized | None:
    """The row's `length` real tokens with their characters, or None if they are not those of its text."""
    texts, is_split = texts_of(row, columns), isinstance(row[columns[0]], list)
    if OFFSETS in row and not is_split:
        window = _window(texts, _real(row, "input_ids"), _real(row, OFFSETS), tokenizer)
        return window if len(window.offsets) == length else None
    encoding = _encode(row, columns, tokenizer, length).encodings[0]
    if len(encoding) != length or ("input_ids" in row and encoding.ids != _real(row, "input_ids")):
        return None
    offsets = encoding.offsets
    if is_split:  # each word's offsets count from that word
        words = join_words(row[columns[0]])[1]
        starts = [0 if word is None else words[word][0] for word in encoding.word_ids]
        offsets = [(start + first, start + last) for start, (first, last) in zip(starts, offsets)]
    return Tokenized(texts, offsets, encoding.sequence_ids, encoding.tokens)


def _window(texts: list[str], ids: Sequence[int], given: Sequence[Any], tokenizer: Any) -> Tokenized:
    """Special tokens part the texts, the last of which is always there. The teacher gets what the window covers."""
    offsets = [(0, 0) if each is None else (each[0], each[1]) for each in given]
    special = {*tokenizer.all_special_ids}
    is_text = [each is not None and (token not in special or each[0] < each[1]) for token, each in zip(ids, given)]
    runs = [list(run) for in_text, run in groupby(range(len(ids)), is_text.__getitem__) if in_text]
    segments: list[int | None] = [None] * len(ids)
    for segment, run in zip(reversed(range(len(texts))), reversed(runs)):
        start, end = offsets[run[0]][0], offsets[run[-1]][1]
        texts[segment] = texts[segment][start:end]
        for position in run:
            segments[position], offsets[position] = (
                segment,
                (offsets[position][0] - start, offsets[position][1] - start),
            )
    return Tokenized(texts, offsets, segments, tokenizer.convert_ids_to_tokens(ids))


def _is_words(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def _real(row: Example, column: str) -> list[Any]:
    values = row[column].tolist() if hasattr(row[column], "tolist") else row[column]
    mask = torch.as_tensor(row["attention_mask"]).tolist() if "attention_mask" in row else [1] * len(values)
    return [value for value, is_real in zip(values, mask) if is_real]


def _encode(row: Example, columns: Sequence[str], tokenizer: Any, length: int) -> Any:
    is_split = isinstance(row[columns[0]], list)
    texts = [row[columns[0]]] if is_split else texts_of(row, columns)
    encode = partial(tokenizer, truncation=True, max_length=length, is_split_into_words=is_split)
    found = encode(*([text] for text in texts))
    if texts[1:] == [""] and "input_ids" in row and found["input_ids"] != [_real(row, "input_ids")]:
        return encode(texts[:1])  # a tokenizer keeps an empty second text in a batch, and drops it from a single row
    return found

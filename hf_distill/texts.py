"""What a model reads for one row, and the words of a text, which no tokenizer has a say in."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

type Text = str | tuple[str, ...]
"""A text, or several that belong together: a pair, a sentence's words, or a query and its candidates."""
type Input = Text | bytes
"""Bytes are the content of an image file."""
type Span = tuple[int, int]

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between their words."""
_UNSPACED = re.compile(f"[{UNSPACED}\u3001-\u303f\uff01-\uff5e]")


def parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def word_spans(text: str) -> list[Span]:
    """A word is a run of letters and digits, a punctuation mark or symbol, or one character of an unspaced script."""
    return [match.span() for match in _word_pattern().finditer(text)]


def spaced_words(text: str) -> list[str]:
    """Words with their marks, each with the space before it, so that in any order they join to a text."""
    spans = word_spans(text)
    ends = [end for (_, end), (start, _) in pairwise(spans) if end < start or _UNSPACED.search(text, end - 1, end + 1)]
    words = [text[start:end] for start, end in pairwise([0, *ends, len(text)])] if spans else []
    return [f" {word}" if not (place or _UNSPACED.match(word)) else word for place, word in enumerate(words)]


def join_words(words: Sequence[str]) -> tuple[str, list[Span]]:
    """The text that these words make, and where each is in it."""
    pieces = [
        word if not index or _are_unspaced(words[index - 1][-1:], word[:1]) else f" {word}"
        for index, word in enumerate(words)
    ]
    return "".join(pieces), [(end - len(word), end) for word, end in zip(words, accumulate(map(len, pieces)))]


def as_words(text: Text) -> tuple[str, list[Span]]:
    return (text, word_spans(text)) if isinstance(text, str) else join_words(text)


def _are_unspaced(left: str, right: str) -> bool:
    return bool(_UNSPACED.match(left) and _UNSPACED.match(right))


@cache
def _word_pattern() -> re.Pattern[str]:
    # `\w` leaves out combining marks, and with them the vowels of Hindi and the accents of decomposed French.
    marks = "".join(mark for mark in map(chr, range(0x300, 0x10000)) if unicodedata.category(mark)[0] == "M")
    attached = f"[{marks}\u200c\u200d\U0001f3fb-\U0001f3ff]"
    letter = rf"[^\W_{UNSPACED}]"
    return re.compile(rf"{letter}(?:{letter}|{attached})*|\S{attached}*")

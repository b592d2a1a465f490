"""Variants of texts, for the teacher to label. They need not be grammatical, nor keep the text's meaning."""

import random
from collections.abc import Callable, Sequence

from hf_distill.texts import Text, spaced_words

SHARE_CHANGED = 0.2
type Words = list[str]


def spliced(words: Words, other: Words, generator: random.Random) -> Words:
    """One text's start and another's end, which often lands between two classes."""
    return words[: generator.randint(1, max(1, len(words) - 1))] + other[generator.randrange(len(other)) :]


def cropped(words: Words, _other: Words, generator: random.Random) -> Words:
    length = max(1, int(len(words) * generator.uniform(0.5, 0.9)))
    start = generator.randint(0, len(words) - length)
    return words[start : start + length]


def swapped(words: Words, other: Words, generator: random.Random) -> Words:
    """Some words give way to those of another text."""
    chosen = _some(words, generator)
    return [generator.choice(other) if place in chosen else word for place, word in enumerate(words)]


def dropped(words: Words, _other: Words, generator: random.Random) -> Words:
    chosen = _some(words, generator)
    return [word for place, word in enumerate(words) if place not in chosen] or words


EDITS: Sequence[Callable[[Words, Words, random.Random], Words]] = (spliced, cropped, swapped, dropped)


def variant(text: Text, other: Text, are_words: bool, generator: random.Random) -> Text:
    """One edit of `text`, which may borrow from `other`. Of several texts that belong together, one is changed."""
    edit = generator.choice(EDITS)
    if isinstance(text, str):
        words, others = spaced_words(text), spaced_words(other if isinstance(other, str) else "")
        return "".join(edit(words, others or words, generator)).strip() if words else text
    if are_words:
        return tuple(edit(list(text), list(other), generator))
    place = generator.randrange(len(text))
    changed = variant(text[place], other[min(place, len(other) - 1)], False, generator)
    return (*text[:place], str(changed), *text[place + 1 :])


def _some(words: Words, generator: random.Random) -> set[int]:
    return set(generator.sample(range(len(words)), max(1, round(SHARE_CHANGED * len(words)))))

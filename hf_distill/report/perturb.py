"""Small changes that should not change a text's class. They work on characters, so they suit any script."""

import random
from collections.abc import Callable, Sequence

from hf_distill.texts import Text

CHARACTERS_FOR_EACH_TYPO = 20
SHARE_KEPT = 0.7


def typos(text: str, generator: random.Random) -> str:
    """Drop, double or swap one letter in twenty, and at least one."""
    letters = [index for index, character in enumerate(text) if character.isalpha()]
    count = min(len(letters), max(1, len(letters) // CHARACTERS_FOR_EACH_TYPO))
    characters = list(text)
    for index in sorted(generator.sample(letters, count), reverse=True):
        here, following = characters[index], characters[index + 1 : index + 2]
        edits = [following, [here, here, *following]] + ([[*following, here]] if following not in ([], [here]) else [])
        characters[index : index + 2] = generator.choice(edits)
    return "".join(characters)


def changed_case(text: str, _generator: random.Random) -> str:
    """Capitals throughout, or small letters where there were capitals only, as in the Latin words of Chinese."""
    change = str.lower if text == text.upper() else str.upper
    # ß stays, since SS would move the offsets of all that follows.
    return "".join(other if len(other := change(character)) == 1 else character for character in text)


def truncated(text: str, _generator: random.Random) -> str:
    return text[: max(1, round(len(text) * SHARE_KEPT))]


PERTURBATIONS: dict[str, Callable[[str, random.Random], str]] = {
    "typos": typos,
    "case": changed_case,
    "truncation": truncated,
}


def perturbed(texts: Sequence[Text], name: str, edited: slice = slice(None)) -> list[Text]:
    """`edited` picks the parts to change, of an input that has several."""
    change, generator = PERTURBATIONS[name], random.Random(0)

    def changed(text: tuple[str, ...]) -> tuple[str, ...]:
        chosen = range(len(text))[edited]
        return tuple(change(part, generator) if index in chosen else part for index, part in enumerate(text))

    return [change(text, generator) if isinstance(text, str) else changed(text) for text in texts]

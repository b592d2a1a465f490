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
    return text.lower() if text == text.upper() else text.upper()


def truncated(text: str, _generator: random.Random) -> str:
    return text[: max(1, round(len(text) * SHARE_KEPT))]


PERTURBATIONS: dict[str, Callable[[str, random.Random], str]] = {
    "typos": typos,
    "case": changed_case,
    "truncation": truncated,
}


def perturbed(texts: Sequence[Text], name: str) -> list[Text]:
    change, generator = PERTURBATIONS[name], random.Random(0)
    return [
        change(text, generator) if isinstance(text, str) else (change(text[0], generator), change(text[1], generator))
        for text in texts
    ]

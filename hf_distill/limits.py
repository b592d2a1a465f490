"""The largest inputs that are accepted. Anything larger is refused before it is read in full."""

from hf_distill.errors import DistillError

TEXT_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
"""Room for a pair of the longest texts, in JSON's six-character escapes."""
CLASSES = 10_000
IMAGE_PIXELS = 80_000_000
JSON_BYTES = 200_000_000
WORKBOOK_BYTES = 500_000_000
"""Unpacked, since a small zip file can hold gigabytes."""
CONFIG_BYTES = 1_000_000


def check_text(text: str) -> str:
    if len(text) > TEXT_CHARACTERS:
        raise DistillError(
            f"The text {text[:30]!r}... has {len(text):,} characters, past the limit of {TEXT_CHARACTERS:,}. "
            "Shorten it, or cut it into several."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DistillError(
            f"The text {text[:60]!a} holds half a character, as when an emoji is cut in two. Remove that half."
        ) from error
    return text


def check_size(name: str, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise DistillError(f"{name} takes {size / 1e6:,.0f} MB, past the limit of {limit / 1e6:,.0f} MB. {advice}")

"""HTML in which every string is text unless it was built here."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """Finished HTML, which is not escaped again."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` becomes `class`, and `text_anchor` becomes `text-anchor`."""
    pairs = "".join(
        f' {key.strip("_").replace("_", "-")}="{escape(_plain(value))}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{joined(children)}</{name}>")


def joined(children: Iterable[object]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else escape(_plain(child)) for child in children))


def table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> Markup:
    """The first row heads it. Columns after the first `text_columns` hold figures, and align right."""

    def line(cells: Sequence[object], kind: str) -> Markup:
        return tag(
            "tr", *(tag(kind, cell, class_="text" if i < text_columns else "figure") for i, cell in enumerate(cells))
        )

    return tag("div", tag("table", line(rows[0], "th"), *(line(row, "td") for row in rows[1:])), class_="scroll")


def _plain(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)

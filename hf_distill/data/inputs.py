"""Each kind of input that a model reads: which columns of a table hold it, and how a row gives it."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from hf_distill.data.cells import as_string, is_blank, is_file, is_list, unpacked
from hf_distill.data.columns import find_texts, first_named, holds, matching_column, named_column, plain
from hf_distill.data.readers.images import SUFFIXES
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError, listed
from hf_distill.serving.pixels import open_image
from hf_distill.texts import Input, Text, as_words, parts

QUERY_NAMES = ("query", "question", "anchor")


@dataclass(frozen=True)
class Columns:
    """A text, or a pair of texts."""

    texts: tuple[str, ...]
    folder: Path = Path()
    soft_label: str | None = None
    kind: ClassVar[str] = "texts"
    needs_table: ClassVar[bool] = False
    has_words: ClassVar[bool] = False
    """Whether an input of several parts is the words of one text."""

    @classmethod
    def passages(cls, value: Text) -> tuple[str, ...]:
        """The whole texts in an input."""
        return (as_words(value)[0],) if cls.has_words else parts(value)

    @classmethod
    def added_beside(cls, example: Text, value: Text) -> Text:
        """An added input in a training row's form: plain texts may go with lists of words, or the reverse."""
        if not cls.has_words:
            return value
        text, spans = as_words(value)
        return text if isinstance(example, str) else tuple(text[start:end] for start, end in spans)

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        return cls(find_texts(table, text, pair, label))

    def in_table(self, table: Table) -> Self:
        """The same columns of another table."""
        names = tuple(named_column(table, name, "text_column") for name in self.texts)
        return replace(self, texts=names, folder=table.folder)

    def are_in(self, table: Table) -> bool:
        return all(matching_column(table, name) for name in self.texts)

    def read(self, row: Row) -> Input:
        """Without anything true in it for a row that has no input."""
        first, *others = (as_string(row.get(column)) for column in self.texts)
        return (first, *others) if others else first

    def __str__(self) -> str:
        return f"{self.kind} from {' and '.join(map(repr, self.texts))}"


class WordColumns(Columns):
    """A text, or a list of its words."""

    has_words = True

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        if pair:
            raise DistillError("This task reads one text for each row. Drop --text_pair_column.")
        return cls(find_texts(table, text or first_named(table.columns, ("tokens", "words")), None, label)[:1])

    def read(self, row: Row) -> Input:
        value = row.get(self.texts[0])
        # A text such as [1] is a list only in a column that is named for one.
        is_split = plain(self.texts[0]) in ("tokens", "words")
        words = unpacked(value) if is_split or not isinstance(value, str) else value
        if is_split and isinstance(words, str):
            words = words.split()
        return tuple(map(as_string, words)) if isinstance(words, list) else as_it_is(words)


class QuestionColumns(Columns):
    kind, needs_table = "questions and contexts", True

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        question = _column(table, text, ("question", "query"), "questions", "text_column")
        return cls(
            (question, _column(table, pair, ("context", "paragraph", "passage"), "contexts", "text_pair_column"))
        )

    def read(self, row: Row) -> Input:
        question, context = (row.get(column) for column in self.texts)
        return as_string(question), as_it_is(context)


class CandidateColumns(Columns):
    """A query and its candidates: one, a list, or a positive and then negatives."""

    kind, needs_table = "queries and candidates", True

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        query = _column(table, text, QUERY_NAMES, "queries", "text_column")
        names = ("documents", "docs", "candidates", "passages", "positive", "positives", "document", "doc", "candidate")
        first = _column(table, pair, (*names, "passage", "context", "paragraph"), "candidates", "text_pair_column")
        negatives = [column for column in table.columns if plain(column).rstrip("s0123456789") == "negative"]
        return cls((query, first, *negatives))

    def read(self, row: Row) -> Input:
        return as_string(row.get(self.texts[0])), *(
            text for column in self.texts[1:] for text in self.cell(row, column)
        )

    def cell(self, row: Row, column: str) -> list[str]:
        value = unpacked(row.get(column))
        if isinstance(value, list) and all(isinstance(text, str) for text in value):
            return list(map(as_string, value))
        return [text] if (text := as_string(row.get(column))) else []


class ImageColumns(Columns):
    """An image that the table holds, or the path of one."""

    kind = "images"

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        found = [column for column in table.columns if holds(table, column, _is_image)]
        held = [column for column in found if not holds(table, column, lambda value: isinstance(value, str))]
        if not text and len(held or found) != 1:
            raise DistillError(
                f"Cannot tell which column of {table.name} holds the images or their paths: it has "
                f"{listed(table.columns)}. Name it with --text_column."
            )
        return cls((named_column(table, text or (held or found)[0], "text_column"),), table.folder)

    def read(self, row: Row) -> Input:
        value, name = row.get(self.texts[0]), "An image"
        if isinstance(value, dict):
            value = value["bytes"] or value["path"]
        if hasattr(value, "getexif"):
            open_image(value).save(file := io.BytesIO(), "PNG")
            return file.getvalue()
        if is_blank(value):
            return b""
        if not isinstance(value, bytes):
            if not (path := self.folder / str(value).strip().replace("\\", "/")).is_file():
                raise DistillError(f"There is no image {str(path)!r}. A path starts from the folder of its table.")
            value, name = path.read_bytes(), str(path)
        open_image(value, name)
        return value


def as_it_is(value: Any) -> str:
    """With its outer spaces, since offsets count them."""
    return str(value) if as_string(value) else ""


def _is_image(value: Any) -> bool:
    is_path = isinstance(value, str) and not is_list(value) and value.strip().lower().endswith(SUFFIXES)
    return is_path or is_file(value) or hasattr(value, "getexif")


def _column(table: Table, given: str | None, names: tuple[str, ...], content: str, setting: str) -> str:
    if not (column := given or first_named(table.columns, names)):
        raise DistillError(
            f"Cannot tell which column of {table.name} holds the {content}: it has {listed(table.columns)}. "
            f"Name it with --{setting}."
        )
    return named_column(table, column, setting)

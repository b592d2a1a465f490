"""Choosing the columns that hold the texts and the labels."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hf_distill.data.cells import as_number, has_no_label, is_blank, is_file, split_names, unpacked
from hf_distill.data.table import LABEL_NAMES, TEXT_NAMES, Row, Table, heading
from hf_distill.errors import DistillError, listed

PAIR_NAMES = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
IDENTIFIER = re.compile(r"(.*[\W_])?(id|idx|index|uuid)|column \d+|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
NUMBERED_LABELS = re.compile(r"(label|class)(id|idx|index)")
MISSING_NUMBERS = ("", "na", "nan", "null", "none")
UNSURE_COMMA = re.compile(r"\s*[-+]?[1-9]\d*,\d{3}\s*")
NUMBER_OR_DATE = re.compile(r"[-+\d\s.,:/T]*")


def is_header_again(row: Row) -> bool:
    """As where two exports were joined into one file."""
    return len(row) > 1 and all(
        isinstance(cell, str) and heading(cell, position).casefold() == column.casefold()
        for position, (column, cell) in enumerate(row.items(), 1)
    )


def find_texts(table: Table, text: str | None, pair: str | None, label: str | None = None) -> tuple[str, ...]:
    """The column of texts, or the two columns of pairs."""
    second = (named_column(table, pair, "text_pair_column"),) if pair else ()
    if text:
        return (named_column(table, text, "text_column"), *second)
    known = {plain(column): column for column in table.columns if column not in (label, *second)}
    if not second and (pairs := [names for names in PAIR_NAMES if known.keys() >= set(names)]):
        return tuple(known[name] for name in pairs[0])
    candidates = [known[name] for name in TEXT_NAMES if name in known]
    if not candidates:
        rows = table.peek()
        others = [column for name, column in known.items() if name not in LABEL_NAMES]
        candidates = [column for column in informative(others) if _holds_words(rows, column)]
        if len(candidates) > 1:
            candidates = [column for column in candidates if not repeats(rows, column)]
    if len(candidates) != 1:
        raise DistillError(
            f"Cannot tell which column of {table.name} holds the texts: it has {listed(table.columns)}. "
            "Name it with --text_column, and the second text of a pair with --text_pair_column."
        )
    return (candidates[0], *second)


def find_label(
    tables: Sequence[Table],
    texts: Sequence[str],
    label: str | None,
    names: Sequence[str] = (),
    fits: Callable[[Any], bool] | None = None,
) -> str | None:
    """The column of labels in the first table that has one. Texts to learn from may come without, and tests with.

    Labels that are no classes have their own likely `names`, and a test that their cells pass.
    """
    if label:
        return named_column(
            next((each for each in tables if matching_column(each, label)), tables[0]), label, "label_column"
        )
    if not (first_named(tables[0].columns, (*names, *LABEL_NAMES)) or tables[0].class_names):
        # Where a later split only adds a `label`, the columns that all share are not the labels.
        with_label = {*map(plain, tables[0].columns), "label"}
        tables = sorted(tables, key=lambda each: {*map(plain, each.columns)} != with_label)
    for table in tables:
        others = informative(column for column in table.columns if plain(column) not in map(plain, texts))
        others = [column for column in others if not holds(table, column, is_file)]
        if fits is None and (numbered := _numbered_labels(table, others)):
            return numbered
        if fits is not None:
            others = [column for column in others if holds(table, column, fits)]
        if others:
            return first_named(others, names) or _choose_label(table, others, by_name_alone=fits is not None)
    return None


def _numbered_labels(table: Table, others: Sequence[str]) -> str | None:
    """A column such as `label_id`, which is taken for an identifier wherever another could hold the labels."""

    def varies(column: str) -> bool:
        return len({*map(str, cells(table, column))}) > 1

    found = next((column for column in table.columns if NUMBERED_LABELS.fullmatch(plain(column))), None)
    return found if found and (not others or (varies(found) and not any(map(varies, others)))) else None


def first_named(columns: Iterable[str], names: Sequence[str]) -> str | None:
    known = {plain(column): column for column in columns}
    return next((known[name] for name in names if name in known), None)


def cells(table: Table, column: str) -> list[Any]:
    """The first few that hold a value."""
    return [row[column] for row in table.peek() if not (has_no_label(row.get(column)) or is_header_again(row))]


def holds(table: Table, column: str, fits: Callable[[Any], bool]) -> bool:
    """Whether most cells pass the test. A stray one is better refused by its row than taken for another kind."""
    found = cells(table, column)
    return sum(map(fits, found)) > len(found) / 2


def holds_several(table: Table, column: str) -> bool:
    """Lists of labels. Names with commas between them count if each also stands alone, as a class may have a comma."""
    found = list(map(unpacked, cells(table, column)))
    split = [split_names(cell) for cell in found if isinstance(cell, str) and as_number(cell) is None]
    alone = {names[0] for names in split if len(names) == 1}
    lists = [list(map(str, cell)) for cell in found if isinstance(cell, list)]
    return len(lists) > len(found) / 2 or any(len(names) > 1 and alone >= {*names} for names in split + lists)


def has_fractions(table: Table, column: str) -> bool:
    """A dash, or a comma that could mark thousands, tells nothing here. Its row is refused when it is read."""
    found = [cell for cell in cells(table, column) if not UNSURE_COMMA.fullmatch(str(cell))]
    numbers = [as_number(cell) for cell in found if plain(str(cell)) not in MISSING_NUMBERS]
    return None not in numbers and any(number and number % 1 for number in numbers)


def _choose_label(table: Table, others: Sequence[str], by_name_alone: bool) -> str:
    rows = table.peek()
    candidates = (
        [column for column in others if plain(column) == "label"]
        or [column for column in others if plain(column) in LABEL_NAMES or column in table.class_names]
        or [column for column in others if not by_name_alone and repeats(rows, column)]
    )
    if len(candidates) != 1:
        raise DistillError(
            f"Cannot tell which column of {table.name} holds the labels: it could be {listed(candidates or others)}. "
            "Name it with --label_column, or pass --label_column none to use no labels."
        )
    if any(str(row.get(candidates[0])).strip() == candidates[0] for row in rows if not is_header_again(row)):
        raise DistillError(
            f"{table.name} seems to have no header: {candidates[0]!r} heads the labels and is one of "
            "them too. Start the file with one row of column names, or confirm the column with --label_column."
        )
    return candidates[0]


def matching_column(table: Table, name: str) -> str | None:
    """The column of this name. Case, spaces and punctuation are ignored where that leaves one match."""
    matches = [column for column in table.columns if name and plain(column) == plain(name)]
    return name if name in table.columns else matches[0] if len(matches) == 1 else None


def named_column(table: Table, name: str, setting: str) -> str:
    if (column := matching_column(table, name)) is None:
        raise DistillError(f"{table.name} has no column {name!r}. Set --{setting} to one of {listed(table.columns)}.")
    return column


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def informative(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if not IDENTIFIER.fullmatch(column)]


def _holds_words(rows: Sequence[Row], column: str) -> bool:
    return any(isinstance(value := row.get(column), str) and not NUMBER_OR_DATE.fullmatch(value) for row in rows)


def repeats(rows: Sequence[Row], column: str) -> bool:
    values = [str(value) for row in rows if not is_blank(value := row.get(column))]
    return bool(values) and len(set(values)) <= len(values) / 2

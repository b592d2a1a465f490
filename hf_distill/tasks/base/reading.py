"""A task's data: from tables to rows with labels, and from those to the trainer's data set."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from hf_distill.data.columns import find_label
from hf_distill.data.inputs import Columns
from hf_distill.data.kinds import INPUTS
from hf_distill.data.rows import WHOLE, Rows
from hf_distill.data.table import Row, Table
from hf_distill.serving.decoders import DECODERS, Decoder
from hf_distill.serving.windows import Window
from hf_distill.tasks.base.modelling import Modelled
from hf_distill.texts import parts

type Number = Callable[[str], int]
"""Gives the number that stands for a class as it is spelt, until the classes are known."""
type Reader = Callable[[Row, Any], tuple[Any, Any]]
"""From a row and its input to the input that is kept and its gold label, which is None if it has none."""
type Teacher = Callable[[list[Any]], Any]
TEXT_COLUMNS = ("text", "text_pair")


class Read(Modelled):
    identity: ClassVar[slice] = WHOLE
    """The parts of an input that must not be on both sides of a split."""
    learns_without_labels: ClassVar[bool] = False
    """Whether the task is what a model was pretrained on, and so what data without labels means."""
    takes_any_texts: ClassVar[bool] = False
    """Whether a row without a label may have another number of texts than one with."""
    is_scored_otherwise: ClassVar[bool] = False
    """Whether `as_scored` changes the rows."""
    variants: ClassVar[int] = 0
    """The most variants of each text that a run makes unasked, where they are known to gain."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """A run's training arguments, where the general ones do not suit."""

    @property
    def columns(self) -> type[Columns]:
        return INPUTS[DECODERS[self.name].reads]

    def columns_in(self, table: Table, columns: Columns) -> Columns:
        return columns.in_table(table)

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        return present(find_label(tables, texts, named))

    @abstractmethod
    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        """Whether these columns, which may be none, look like the task's labels. Its inputs' columns were found."""

    def are_plain_classes(self, table: Table, labels: Sequence[str], splits: Iterable[Rows]) -> bool:
        """Whether labels that suited the task turn out, once all are read, to be one class for each row."""
        return False

    def declared_classes(self, tables: Sequence[Table], labels: Sequence[str]) -> list[str] | None:
        return next((table.class_names[name] for table in tables for name in labels if name in table.class_names), None)

    @abstractmethod
    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        """`labels` has an empty name for a column that this table lacks."""

    def check_classes(self, classes: Sequence[str]) -> None:
        """Refuse names that the scores cannot make sense of."""

    def renumbered(self, label: Any, numbers: Sequence[int]) -> Any:
        """A gold label or an answer, with class i as class `numbers[i]`."""
        return label

    def is_pretraining_head(self, classes: Sequence[str], labels: Sequence[str]) -> bool:
        """Whether a trained head with these classes is one to replace, and no teacher for these labels."""
        return False

    def in_teachers_units(self, splits: Mapping[str, Rows], teacher: Teacher | None) -> Mapping[str, Rows]:
        """Labels that are numbers, on the scale of the outputs. `teacher` gives those, if it is trained."""
        return splits

    def check_mixable(self, rows: Rows, first: Teacher | None, other: Teacher, role: str) -> None:
        """A further teacher must be in the units of the first or, if that is yet to be trained, of the labels."""

    def arranged(self, rows: Rows, decoder: Decoder, processor: Any, scored: bool) -> Rows:
        """A split as it is trained on or scored, where that is not as it was read."""
        if scored and self.is_scored_otherwise:
            return rows.rewritten(self.as_scored(list(rows), decoder, processor))
        return rows

    def as_scored(self, rows: Sequence[tuple[Any, Any]], decoder: Decoder, processor: Any) -> Iterable[tuple[Any, Any]]:
        """The same for a few inputs and labels in memory, which may have been arranged for training."""
        return rows

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Decoder, processor: Any) -> dict[str, Any]:
        """Columns of the trainer's data set. The texts stay, for a teacher that has another tokenizer."""
        texts = dict(zip(TEXT_COLUMNS, map(list, zip(*map(parts, inputs)))))
        encoded = processor(*texts.values(), truncation=True, max_length=decoder.settings["max_length"])
        labels = [self.training_label(label, decoder.labels) for label in gold]
        return {**texts, **encoded, "length": list(map(len, encoded["input_ids"])), "labels": labels}

    def count_encoded(self, inputs: list[Any], gold: list[Any], decoder: Decoder, processor: Any) -> int:
        """The rows that the trainer gets from these. A long input may make several."""
        return len(next(iter(self.encode(inputs, gold, decoder, processor).values())))

    def training_label(self, label: Any, classes: Sequence[str]) -> Any:
        raise NotImplementedError


def present(column: str | None) -> tuple[str, ...]:
    return () if column is None else (column,)


def window_columns(window: Window, texts: Sequence[str], decoder: Decoder) -> dict[str, Any]:
    """One row of the trainer's data set. It has its own part of the long text, which its offsets count from."""
    body = window.offsets[window.body]
    start, end = (body[0][0], body[-1][1]) if body else (0, 0)
    offsets = list(window.offsets)
    offsets[window.body] = [(first - start, last - start) for first, last in body]
    return {
        **dict(zip(TEXT_COLUMNS, (*texts[:-1], texts[-1][start:end]))),
        "input_ids": window.ids,
        "attention_mask": [1] * len(window),
        **({"token_type_ids": window.type_ids} if decoder.settings["segment_ids"] else {}),
        "offset_mapping": offsets,
        "length": len(window),
    }

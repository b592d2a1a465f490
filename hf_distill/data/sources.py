"""From whatever `data` is to examples, by split: a file, a folder, a Hub data set, a Dataset or a DataFrame."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from hf_distill.data.columns import Columns, Text, find_label, find_texts, is_blank, matching_column, named_column
from hf_distill.data.tables import READERS, Table, read_table
from hf_distill.errors import DistillError, first_line, listed

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
NO_LABEL_COLUMN = "none"


@dataclass(frozen=True, slots=True)
class Example:
    text: Text
    label: str | None


@dataclass
class Corpus:
    columns: Columns
    class_names: list[str] | None
    """The names of a `ClassLabel` column, in its order."""
    ignored: list[str]
    """The files or splits that are none of train, validation and test."""
    splits: dict[str, list[Example]] = field(default_factory=dict)
    skipped: int = 0


def read_corpus(
    data: Any,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    dataset_config: str | None = None,
    encoding: str = "utf-8-sig",
) -> Corpus:
    tables, ignored = _tables(data, dataset_config, encoding)
    first = tables["train"][0]
    if not first.peek():
        raise DistillError(f"{first.name} has no rows. Add texts to train on.")
    texts = find_texts(first, text_column, text_pair_column, label_column)
    every = [table for split in SPLITS for table in tables.get(split, ())]
    label = None if label_column == NO_LABEL_COLUMN else find_label(every, texts, label_column)
    class_names = next((table.class_names[label] for table in every if label in table.class_names), None)
    corpus = Corpus(Columns(texts, label), class_names, ignored)
    for split, parts in tables.items():
        corpus.splits[split] = [example for table in parts for example in _examples(table, corpus)]
    return corpus


def _examples(table: Table, corpus: Corpus) -> list[Example]:
    columns = Columns(tuple(named_column(table, name, "text_column") for name in corpus.columns.texts))
    label = matching_column(table, corpus.columns.label or "") or ""  # a split without the column has no labels
    examples = []
    for row in table.rows:
        if "".join(text := columns.text(row)):
            examples.append(Example(text, _label(row.get(label), table.class_names.get(label))))
        else:
            corpus.skipped += 1
    return examples


def _label(value: Any, class_names: list[str] | None) -> str | None:
    """A label as text. 1, 1.0 and "1" are one label, since a column with gaps is often saved as floats."""
    if isinstance(value, list | dict):
        raise DistillError(f"A label is {repr(value)[:60]}. Give each text one class: multi-label is not supported.")
    if is_blank(value):
        return None
    if class_names is not None:
        return class_names[int(value)] if value >= 0 else None  # the Hub hides a test set's labels as -1
    label = re.sub(r"^\s*(-?\d+)(\.0*)?\s*$", r"\1", str(value))
    return None if label == "-100" else label


def _tables(data: Any, dataset_config: str | None, encoding: str) -> tuple[dict[str, list[Table]], list[str]]:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            data = datasets.load_from_disk(path)
        elif path.is_dir():
            return _folder(path, encoding)
        elif path.exists() or path.suffix.lower() in READERS or not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(data)):
            return {"train": [read_table(path, encoding)]}, []
        else:
            data = _download(str(data), dataset_config)
    parts = data if isinstance(data, Mapping) else {"train": data}
    tables = {SPLIT_NAMES[name]: [_in_memory(part, name)] for name, part in parts.items() if name in SPLIT_NAMES}
    if "train" not in tables:
        raise DistillError(f"The data has the splits {listed(parts)}, but no 'train'. Pass one split, or name it so.")
    return tables, [name for name in parts if name not in SPLIT_NAMES]


def _folder(folder: Path, encoding: str) -> tuple[dict[str, list[Table]], list[str]]:
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in READERS:
            name = re.sub(r"-\d+-of-\d+.*", "", path.stem.lower())
            files.setdefault(SPLIT_NAMES.get(name, ""), []).append(path)
    ignored = [path.name for path in files.pop("", [])]
    if "train" not in files:
        raise DistillError(
            f"The folder {str(folder)!r} has no train file. Name its files train, validation and test, "
            f"ending in one of {', '.join(READERS)}, or give one file."
        )
    for split, paths in files.items():
        if len(paths) > 1 and not all("-of-" in path.stem for path in paths):
            raise DistillError(f"{listed(path.name for path in paths)} could each be the {split} split. Keep one.")
    return {split: [read_table(path, encoding) for path in paths] for split, paths in files.items()}, ignored


def _download(name: str, config: str | None) -> Any:
    try:
        return datasets.load_dataset(name, config)
    except (OSError, ValueError, RuntimeError) as error:
        raise DistillError(
            f"{name!r} is not a file or folder, and it cannot be loaded from the Hub. Check the name, and pick a "
            f"subset with --dataset_config if it has several. datasets said: {first_line(error)}"
        ) from error


def _in_memory(data: Any, split: str) -> Table:
    name = f"the {split} data"
    if isinstance(data, datasets.Dataset):
        classes = {column: kind.names for column, kind in data.features.items() if hasattr(kind, "names")}
        return Table(name, data.column_names, iter(data.with_format(None)), classes)
    if not hasattr(data, "to_dict") or not hasattr(data, "notna"):
        raise DistillError(f"data is a {type(data).__name__}. Give a path, a Hub id, a Dataset or a DataFrame.")
    frame = data.rename(columns=str).astype(object)
    return Table(name, list(frame.columns), iter(frame.where(frame.notna(), None).to_dict("records")))

"""From whatever `data` is to its tables, by split: a file, a folder, a Hub data set, a Dataset or a DataFrame."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets

from hf_distill.data.readers import READERS, read_table
from hf_distill.data.readers.images import has_images
from hf_distill.data.table import ReadOptions, Table
from hf_distill.errors import DistillError, first_line, listed

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)

type Found = tuple[dict[str, list[Table]], list[str]]
"""The tables of each split, and the names of what belongs to none."""


def find_tables(data: Any, dataset_config: str | None, options: ReadOptions, needed: str) -> Found:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            data = datasets.load_from_disk(path)
        elif path.is_dir():
            return _folder(path, options, needed)
        elif path.exists() or path.suffix.lower() in READERS or not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", str(data)):
            return {needed: [read_table(path, options)]}, []
        else:
            data = _download(str(data), dataset_config)
    parts = data if isinstance(data, Mapping) else {needed: data}
    tables = {
        SPLIT_NAMES[name]: [_one_split(part, name, options)] for name, part in parts.items() if name in SPLIT_NAMES
    }
    if len(tables) < len(SPLIT_NAMES.keys() & parts.keys()):
        raise DistillError(f"Of the splits {listed(parts)}, two could each be the validation split. Keep one.")
    if needed not in tables:
        raise DistillError(
            f"The data has the splits {listed(parts)}, but no {needed!r}. Pass one split, or name it so."
        )
    return tables, [name for name in parts if name not in SPLIT_NAMES]


def _folder(folder: Path, options: ReadOptions, needed: str) -> Found:
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in READERS:
            name = re.sub(r"-\d+-of-\d+.*", "", path.stem.lower())
            files.setdefault(SPLIT_NAMES.get(name, ""), []).append(path)
    ignored = [path.name for path in files.pop("", [])]
    if not files:
        # Beside other folders of images, one that is named train is a class.
        pictured = [path for path in sorted(folder.glob("[!._]*/")) if has_images(path)]
        if pictured and all(path.name.lower() in SPLIT_NAMES for path in pictured):
            files = {SPLIT_NAMES[path.name.lower()]: [path] for path in pictured}
        elif pictured or has_images(folder):
            files[needed] = [folder]
    if needed not in files:
        raise DistillError(
            f"The folder {str(folder)!r} has no {needed} file. Name its files train, validation and test, "
            f"ending in one of {', '.join(READERS)}, or give one file."
        )
    for split, paths in files.items():
        if len(paths) > 1 and not all("-of-" in path.stem for path in paths):
            raise DistillError(f"{listed(path.name for path in paths)} could each be the {split} split. Keep one.")
    return {split: [read_table(path, options) for path in paths] for split, paths in files.items()}, ignored


def _download(name: str, config: str | None) -> Any:
    try:
        return datasets.load_dataset(name, config)
    except (OSError, ValueError, RuntimeError) as error:
        raise DistillError(
            f"{name!r} is not a file or folder, and it cannot be loaded from the Hub. Check the name, and pick a "
            f"subset with --dataset_config if it has several. datasets said: {first_line(error)}"
        ) from error


def _one_split(data: Any, split: str, options: ReadOptions) -> Table:
    if isinstance(data, str | os.PathLike):
        return read_table(Path(data).expanduser(), options)
    name = f"the {split} data"
    if isinstance(data, datasets.Dataset | datasets.IterableDataset):
        for column, kind in (data.features or {}).items():
            if isinstance(kind, datasets.Image):
                data = data.cast_column(column, datasets.Image(decode=False))
            elif hasattr(kind, "decode"):  # sound and film
                data = data.remove_columns(column)
        kinds = {column: getattr(kind, "feature", kind) for column, kind in (data.features or {}).items()}
        classes = {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}
        return Table(name, data.column_names or list(next(iter(data), ())), iter(data.with_format(None)), classes)
    if not hasattr(data, "to_dict") or not hasattr(data, "notna"):
        raise DistillError(f"data is a {type(data).__name__}. Give a path, a Hub id, a Dataset or a DataFrame.")
    frame = data.rename(columns=str).astype(object)
    rows = frame.where(frame.notna(), None).itertuples(index=False, name=None)
    return Table(name, list(frame.columns), (dict(zip(frame.columns, row)) for row in rows))

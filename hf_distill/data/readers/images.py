"""A folder of images. Each is labelled with the name of its subfolder, if it is in one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_distill.data.table import Table
from hf_distill.errors import DistillError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".heic",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
"""Pillow cannot open HEIC, and its error is better than a class that vanishes."""


def has_images(folder: Path) -> bool:
    return any(_images(folder))


def read_images(folder: Path) -> Table:
    deeper = (path for path in _images(folder, ["*/*/**/*"]) if not any(part[0] == "_" for part in path.parent.parts))
    if nested := next(deeper, None):
        raise DistillError(
            f"{str(folder)!r} has folders of images inside {nested.parts[0]!r}. Keep one folder for each class, "
            "alone or in folders named train, validation and test, with no others beside those."
        )
    paths = sorted(_images(folder))
    if not paths:
        raise DistillError(f"The folder {str(folder)!r} has no images. Give a file, or a folder of images.")
    rows = ({"image": path.as_posix(), "label": path.parent.name} for path in paths)
    return Table(folder.name, ["image", "label"], rows, folder=folder)


def _images(folder: Path, patterns: Sequence[str] = ("*", "*/*")) -> Iterator[Path]:
    """Without the hidden files and folders that systems and notebooks leave."""
    paths = (path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern))
    return (path for path in paths if path.suffix.lower() in SUFFIXES and not any(p[0] == "." for p in path.parts))

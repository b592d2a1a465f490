"""A folder of images. Each is labelled with the name of its subfolder, if it is in one."""

from collections.abc import Iterator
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
"""Pillow opens HEIC only with a plugin. Without that an error is better than a class that vanishes."""


def has_images(folder: Path) -> bool:
    return any(_images(folder))


def read_images(folder: Path) -> Table:
    paths = sorted(_images(folder))
    if not paths:
        raise DistillError(f"The folder {str(folder)!r} has no images. Give a file, or a folder of images.")
    rows = ({"image": path.as_posix(), "label": path.parent.name} for path in paths)
    return Table(folder.name, ["image", "label"], rows, folder=folder)


def _images(folder: Path) -> Iterator[Path]:
    """Without the hidden files and folders that systems and notebooks leave."""
    paths = (path.relative_to(folder) for path in folder.glob("**/*", recurse_symlinks=True))
    return (path for path in paths if path.suffix.lower() in SUFFIXES and not any(p[0] == "." for p in path.parts))

"""The cache's files: rows of bytes under a total size cap, shared safely between processes."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from hf_distill.errors import DistillError

CACHE_FOLDER, SUFFIX = "teacher_cache", ".teacher-cache"
NEVER_EVICTED = "completions-"
"""Files whose names start so are small, and slow to write again."""
FREE_BYTES_KEPT = 2 * 10**9
"""The cache must never take the room that the next checkpoint needs."""
LOCK_TIMEOUT_SECONDS = 60


class RowStore:
    """One SQLite file in a folder that only its owner can read.

    At the cap, the folder's least recently used files are evicted. A file in use then stops growing and keeps
    its rows: training reads them all once an epoch, so replacing old rows by new ones would make every read miss.
    """

    def __init__(self, folder: Path, name: str, max_bytes: int, in_use: set[Path]) -> None:
        self.path = folder / f"{name}{SUFFIX}"
        self.max_bytes = max_bytes
        self.in_use = in_use
        self._connection: sqlite3.Connection | None = None
        in_use.add(self.path)

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """The rows that are stored and intact."""
        query = "SELECT key, checksum, value FROM rows WHERE key = ?"
        rows = self._run(lambda database: [row for key in keys for row in database.execute(query, (key,))]) or []
        return {key: value for key, checksum, value in rows if checksum == xxhash.xxh3_64_digest(value)}

    def write(self, rows: Mapping[bytes, bytes]) -> bool:
        """Store the rows, and say whether there was room for them."""
        records = [(key, xxhash.xxh3_64_digest(value), value) for key, value in rows.items()]
        self._run(lambda _: None)  # room is made beside its own file
        if not self._make_room(2 * sum(map(len, rows.values()))):  # at worst, each row leaves half a page empty
            return False
        return (
            self._run(lambda database: database.executemany("REPLACE INTO rows VALUES (?, ?, ?)", records)) is not None
        )

    def _run[Result](self, action: Callable[[sqlite3.Connection], Result]) -> Result | None:
        """One transaction. A cache that fails costs time and nothing else, since a miss runs the teacher."""
        try:
            with self._connect() as database:
                return action(database)
        except sqlite3.DatabaseError as error:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
            if not isinstance(error, sqlite3.OperationalError):  # damaged, as opposed to locked or out of space
                self.path.unlink(missing_ok=True)
            return None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)  # also marks the file as recently used
            except OSError as error:
                raise DistillError(
                    f"Cannot write the teacher's cache ({error}). Name another teacher_cache_dir, or turn it off."
                ) from error
            self._connection = sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False)
            self._connection.executescript(
                "PRAGMA page_size = 16384; PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, checksum BLOB, value BLOB)"
            )
        return self._connection

    def _make_room(self, needed: int) -> bool:
        files: dict[Path, os.stat_result] = {}
        for path in self.path.parent.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):  # another process has just evicted it
                files[path] = path.stat()
        excess = needed + sum(file.st_size for file in files.values()) - self.max_bytes
        for path in sorted(files.keys() - self.in_use, key=lambda path: files[path].st_mtime):
            if excess > 0 and not path.name.startswith(NEVER_EVICTED):
                path.unlink(missing_ok=True)
                excess -= files[path].st_size
        return bool(files) and excess <= 0 and shutil.disk_usage(self.path.parent).free > needed + FREE_BYTES_KEPT


def cache_folder(args: Any) -> Path:
    return Path(args.teacher_cache_dir or Path(args.output_dir or ".", CACHE_FOLDER)).expanduser()


def store_opener(args: Any) -> Callable[[str], RowStore]:
    """The stores that one opener opens never evict each other."""
    return partial(RowStore, cache_folder(args), max_bytes=int(args.teacher_cache_max_gb * 1e9), in_use=set())

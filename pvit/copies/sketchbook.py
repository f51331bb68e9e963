"""Sketches and finished searches in an SQLite file: they take no memory, and outlive a run."""

import sqlite3
import threading
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL

from pvit.copies.sketches import SIDE, SKETCH, sketch
from pvit.errors import PvitError
from pvit.images import decode
from pvit.prefetch import batched, prefetch_each
from pvit.progress import progress

# Raise it with any change to what a sketch holds, or to how pairs are proposed or compared.
VERSION = 1
_MAKER = zlib.crc32(f"{VERSION} {cv2.__version__} {PIL.__version__}".encode()) >> 1
_WRITES_PER_COMMIT = 1024


class Sketchbook:
    """Sketches by the digest of their image, and searches by name. Threads may share it.

    An entry that fails its checksum counts as missing.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._lock = database, threading.Lock()
        database.executescript(f"""
            PRAGMA auto_vacuum = FULL;
            PRAGMA synchronous = OFF;
            PRAGMA user_version = {_MAKER};
            CREATE TABLE IF NOT EXISTS sketches (name TEXT PRIMARY KEY, checksum, data);
            CREATE TABLE IF NOT EXISTS searches (name TEXT PRIMARY KEY, checksum, data);
        """)

    def __contains__(self, digest: str) -> bool:
        return bool(self._get("sketches", digest))

    def __getitem__(self, digest: str) -> np.void:
        return np.frombuffer(self._get("sketches", digest), SKETCH)[0]

    def add(self, digest: str, image: Any) -> None:
        """Decode and sketch the image, unless it is here already."""
        if digest not in self:
            self._put("sketches", digest, sketch(decode(image, SIDE)).tobytes())

    def fill(self, images: Iterable[tuple[str, Any]], count: int, workers: int | None) -> None:
        """Add `count` pairs of digest and image, in threads."""
        batches = batched(images, 32, lambda p: len(p[1]) if isinstance(p[1], bytes) else 0, 2**20)
        added = prefetch_each(lambda pair: self.add(*pair), batches, workers)
        for _ in progress("Looking for copies", added, count):
            pass

    def keep_only(self, digests: Container[str]) -> None:
        names = self._database.execute("SELECT name FROM sketches")
        gone = [row for row in names if row[0] not in digests]
        self._database.executemany("DELETE FROM sketches WHERE name = ?", gone)

    def search(self, name: str) -> bytes:
        return self._get("searches", name)

    def save_search(self, name: str, data: bytes) -> None:
        self._put("searches", name, data)

    def close(self) -> None:
        """Save the work so far. After an error, threads may still be adding to it."""
        with self._lock, closing(self._database):
            self._database.commit()

    def _get(self, table: str, name: str) -> bytes:
        query = f"SELECT checksum, CAST(data AS BLOB) FROM {table} WHERE name = ?"
        with self._lock:
            checksum, data = self._database.execute(query, [name]).fetchone() or (0, b"")
        return data if data and checksum == _checksum(name, data) else b""

    def _put(self, table: str, name: str, data: bytes) -> None:
        row = (name, _checksum(name, data), data)
        with self._lock:
            self._database.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)
            if self._database.total_changes % _WRITES_PER_COMMIT == 0:
                self._database.commit()


def _checksum(name: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(name.encode()))


@contextmanager
def open_sketchbook(file: Path) -> Iterator[Sketchbook]:
    """A file that is damaged, or that other versions wrote, is started anew."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if not _is_usable(file):
        file.unlink(missing_ok=True)
    try:
        with closing(Sketchbook(sqlite3.connect(file, check_same_thread=False))) as book:
            yield book
    except sqlite3.OperationalError as error:
        raise PvitError(f"Cannot write in {file.parent}: {error}.") from error


def _is_usable(file: Path) -> bool:
    with suppress(sqlite3.DatabaseError, UnicodeError), closing(sqlite3.connect(file)) as database:
        (maker,) = database.execute("PRAGMA user_version").fetchone()
        return maker == _MAKER and database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    return False


@dataclass(frozen=True)
class Sketches:
    """Some of a sketchbook's sketches, as a list."""

    book: Sketchbook
    digests: Sequence[str]

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, number: int) -> np.void:
        return self.book[self.digests[number]]

    def take(self, rows: np.ndarray) -> "Sketches":
        return Sketches(self.book, [self.digests[row] for row in rows])

    def blocks(self, size: int = 256) -> Iterator[np.ndarray]:
        for digests in batched(self.digests, size):
            yield np.frombuffer(b"".join(self.book[each].tobytes() for each in digests), SKETCH)

    def summary(self) -> np.ndarray:
        """The `digest`, `blank` and `count` of every sketch."""
        small = np.dtype([(name, SKETCH[name]) for name in ("digest", "blank", "count")])
        return np.concatenate([b[list(small.names or ())].astype(small) for b in self.blocks()])

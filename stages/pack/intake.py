"""The first step of packing: decode each image once, and keep the readable ones on disk."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from pvit.errors import PvitError
from pvit.files import content_digest
from pvit.fitting.cut import shuffle_key
from pvit.images import UnreadableImage, decode
from pvit.prefetch import batched, prefetch_each
from stores.digests import DigestSet, packed_digests
from stores.sources import Item
from stores.workspace import Workspace

if TYPE_CHECKING:
    from pvit.copies.sketchbook import Sketchbook

_BATCH_IMAGES = 128
_BATCH_BYTES = 2**20


def checked_items(
    items: Iterable[Item], workspace: Workspace, book: "Sketchbook | None", workers: int | None
) -> Iterator[tuple[Item, str]]:
    """The items in their order, with `error` set on each that does not decode, and their digests.

    With a `book`, the one decoding also makes the image's sketch, and an image that has a sketch is
    not decoded. Without, an image that is in the workspace's shards is not.
    """
    packed = DigestSet(() if book else packed_digests(workspace.packed_sources()))

    def check(item: Item) -> tuple[Item, str]:
        digest = content_digest(item.data)
        try:
            if item.error is None and book:
                book.add(digest, item.data)
            elif item.error is None and digest not in packed:
                # At an eighth of its size a JPEG is still parsed to its last byte.
                decode(item.data, side=1)
        except UnreadableImage as error:
            return replace(item, data=b"", error=str(error)), digest
        return item, digest

    batches = batched(items, _BATCH_IMAGES, lambda item: len(item.data), _BATCH_BYTES)
    return prefetch_each(check, batches, workers)


class Row(NamedTuple):
    path: str
    label: str | None
    group: str | None
    digest: str
    offset: int
    size: int


class Spool:
    """Images in one file and their rows in SQLite, so that memory is the same for any number."""

    def __init__(self, table: sqlite3.Connection, images: BinaryIO, seed: int) -> None:
        self._table, self._images, self._seed = table, images, seed
        # With the index in place from the start SQLite never sorts, so it needs no temporary files.
        table.executescript("""
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE images (path, label, given_group, digest, offset, size, rank);
            CREATE INDEX shuffled ON images (rank);
            BEGIN;
        """)

    def add(self, item: Item, digest: str) -> None:
        rank = shuffle_key(self._seed, digest)
        place = (self._images.tell(), len(item.data))
        row = (item.path, item.label, item.group, digest, *place, rank)
        self._table.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._images.write(item.data)

    def in_order(self) -> Iterator[Row]:
        return self._rows("rowid")

    def shuffled(self) -> Iterator[Row]:
        """Ordered by the seed and the images' bytes alone, with identical images adjacent."""
        return self._rows("rank, rowid")

    def item(self, row: Row) -> Item:
        self._images.seek(row.offset)
        return Item(row.path, row.label, self._images.read(row.size), group=row.group)

    def _rows(self, order: str) -> Iterator[Row]:
        columns = "path, label, given_group, digest, offset, size"
        return map(Row._make, self._table.execute(f"SELECT {columns} FROM images ORDER BY {order}"))


@contextmanager
def spooling(scratch: Path, seed: int) -> Iterator[Spool]:
    with (scratch / "images").open("w+b") as images:
        table = sqlite3.connect(scratch / "rows.sqlite")
        try:
            yield Spool(table, images, seed)
        except sqlite3.OperationalError as error:
            raise PvitError(f"Cannot write in {scratch}: {error}.") from error
        finally:
            table.close()

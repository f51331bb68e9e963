"""Packed images: deterministic WebDataset tars, each with an index for reading rows by offset.

Sample n of a split is three members: `n.EXT`, the image's original bytes; `n.cls`, its label; and
`n.json`, its original path, class name and any group. The source's manifest holds the digest of
each tar and each index, and an index holds the digest of each image.
"""

import hashlib
import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from pvit.files import content_digest, file_digest, fingerprint
from pvit.images import FORMATS, image_format
from pvit.manifest import Manifest, Record, StaleError, check_file
from stores.sources.base import Item

REMEDY = "Run `pipeline pack`."
UNREADABLE = "unreadable.jsonl"
GROUPS = "groups.jsonl"


@dataclass(frozen=True)
class ShardIndex:
    path: Path
    paths: list[str]
    labels: list[int]
    """Positions in the split's `classes`; -1 for none."""
    offsets: list[int]
    sizes: list[int]
    digests: list[str]
    groups: list[str | None] | None = None

    def named(self) -> list[str | None]:
        """The group that a list names for each image, or None."""
        return self.groups or [None] * len(self.paths)

    def read(self, row: int) -> bytes:
        """The original bytes of one image. Each call opens the file, so threads share nothing."""
        try:
            with self.path.open("rb") as stream:
                stream.seek(self.offsets[row])
                data = stream.read(self.sizes[row])
        except FileNotFoundError:
            raise StaleError(self.path, "is missing", REMEDY) from None
        if content_digest(data) != self.digests[row]:
            raise StaleError(self.path, "is damaged or cut short", REMEDY)
        return data


class ShardRecord(Record):
    """What the manifest keeps of a shard."""

    rows: int
    key: str
    """A digest of the images' bytes in order, and of nothing else."""
    size: int
    digest: str
    index_digest: str


class Shard(ShardRecord):
    path: Path

    def index(self) -> ShardIndex:
        sidecar = self.path.with_suffix(".json")
        try:
            text = sidecar.read_bytes()
        except FileNotFoundError:
            raise StaleError(sidecar, "is missing", REMEDY) from None
        if content_digest(text) != self.index_digest:
            raise StaleError(sidecar, "is damaged", REMEDY)
        return ShardIndex(self.path, **json.loads(text))

    def check_size(self) -> None:
        if not self.path.is_file():
            raise StaleError(self.path, "is missing", REMEDY)
        if self.path.stat().st_size != self.size:
            raise StaleError(self.path, "is damaged or cut short", REMEDY)

    def verify(self) -> None:
        """Check every byte of the shard and of its index."""
        self.check_size()
        if file_digest(self.path) != self.digest:
            raise StaleError(self.path, "is damaged", REMEDY)
        self.index()


@dataclass(frozen=True)
class Split:
    name: str
    classes: list[str]
    """The sorted class names of the split's source."""
    shards: list[Shard]
    rows: int
    shard_size: int
    fingerprint: str
    """Stands for the images, their order, labels and paths, and the class names."""

    def items(self) -> Iterator[Item]:
        """The packed images again, as their source gave them."""
        for index in (shard.index() for shard in self.shards):
            columns = zip(index.paths, index.labels, index.named(), strict=True)
            for row, (path, label, group) in enumerate(columns):
                name = self.classes[label] if label >= 0 else None
                yield Item(path, name, index.read(row), group=group)

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Each image's position in `classes`; -1 for none."""
        return self.relabel([n for shard in self.shards for n in shard.index().labels], classes)

    def relabel(self, labels: Sequence[int], classes: Sequence[str]) -> np.ndarray:
        """Labels of this split as positions in `classes`, matched by name. -1 stays -1."""
        position = {name: number for number, name in enumerate(classes)}
        return np.array([*(position[name] for name in self.classes), -1])[np.asarray(labels)]

    def locate(self, row: int) -> tuple[int, int]:
        """The shard, and so the chunk of a store, that holds a row; and the row's place in it."""
        return divmod(int(row), self.shard_size)

    def image(self, row: int) -> tuple[str, int, bytes]:
        """An image's original path, its label and its bytes."""
        shard, place = self.locate(row)
        index = self.shards[shard].index()
        return index.paths[place], index.labels[place], index.read(place)


class Group(Record):
    """Images that count as one: a line of groups.jsonl, which lists the largest first."""

    split: str
    paths: list[str]
    rows: list[int]
    """Of `paths` in the split."""
    identical: list[str]
    """Further files with the same bytes and class as one of `paths`. They are not packed."""

    @property
    def size(self) -> int:
        return len(self.paths) + len(self.identical)


class SourceManifest(Manifest):
    settings: dict[str, Any]
    classes: list[str]
    splits: dict[str, list[ShardRecord]]
    unreadable: int
    unreadable_digest: str
    group_counts: dict[str, int] = Field(default_factory=dict)
    """For each split that is cut from the training images; an image with no copy is a group too."""
    groups_digest: str | None = None

    @property
    def rows(self) -> int:
        return sum(record.rows for records in self.splits.values() for record in records)

    def split(self, folder: Path, name: str) -> Split:
        shards = [
            Shard(path=_shard_path(folder, name, number), **record.model_dump())
            for number, record in enumerate(self.splits[name])
        ]
        return Split(
            name=name,
            classes=self.classes,
            shards=shards,
            rows=sum(shard.rows for shard in shards),
            shard_size=self.settings["shard_size"],
            fingerprint=fingerprint(self.classes, [shard.index_digest for shard in shards]),
        )

    def verify(self, folder: Path) -> None:
        """Check every byte in the folder."""
        for name in self.splits:
            for shard in self.split(folder, name).shards:
                shard.verify()
        check_file(folder / UNREADABLE, self.unreadable_digest, REMEDY)
        self.groups(folder)

    def groups(self, folder: Path) -> list[Group]:
        """The groups of two or more images, largest first."""
        if self.groups_digest is None:
            return []
        check_file(folder / GROUPS, self.groups_digest, REMEDY)
        lines = (folder / GROUPS).read_bytes().splitlines()
        return [Group.model_validate_json(line) for line in lines]


def _shard_path(folder: Path, split: str, number: int) -> Path:
    return folder / f"{split}-{number:05d}.tar"


class SplitWriter:
    """Writes one split's images, in the order given. `records` is whole after the `with` block."""

    def __init__(self, folder: Path, name: str, classes: list[str], shard_size: int) -> None:
        self.records: list[ShardRecord] = []
        self._folder, self._name, self._shard_size = folder, name, shard_size
        self._labels: dict[str | None, int] = {name: n for n, name in enumerate(classes)}
        self._index: dict[str, list[Any]] = {}
        self._rows = 0
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._open:
            if error is None and self._index:
                self._finish()

    def add(self, item: Item, digest: str) -> None:
        if not self._index:
            self._start()
        key, label, data = f"{self._rows:09d}", self._labels.get(item.label, -1), item.data
        offset = self._stream.tell() + tarfile.BLOCKSIZE
        row = (item.path, label, offset, len(data), digest, item.group)
        note = {"path": item.path, "class_name": item.label}
        note |= {"group": item.group} if item.group else {}
        for column, value in zip(self._index.values(), row, strict=True):
            column.append(value)
        self._write(
            _member(f"{key}.{FORMATS[image_format(data)]}", data)
            + _member(f"{key}.cls", b"%d" % label)
            + _member(f"{key}.json", json.dumps(note).encode())
        )
        self._rows += 1
        if self._rows % self._shard_size == 0:
            self._finish()

    def _start(self) -> None:
        self._path = _shard_path(self._folder, self._name, len(self.records))
        self._stream = self._open.enter_context(self._path.open("wb", buffering=2**18))
        self._hash = hashlib.sha256()
        self._index = {field.name: [] for field in fields(ShardIndex)[1:]}

    def _write(self, data: bytes) -> None:
        self._stream.write(data)
        self._hash.update(data)

    def _finish(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        size = self._stream.tell()
        self._open.close()
        if not any(self._index["groups"]):
            del self._index["groups"]
        text = json.dumps(self._index, separators=(",", ":")).encode()
        self._path.with_suffix(".json").write_bytes(text)
        record = ShardRecord(
            rows=len(self._index["digests"]),
            key=fingerprint(self._index["digests"]),
            size=size,
            digest=self._hash.hexdigest(),
            index_digest=content_digest(text),
        )
        self.records.append(record)
        self._index = {}


# A ustar header of an empty, nameless file with no owner and no time. Filling in its three varying
# fields gives the bytes of TarInfo.tobuf in a sixth of the time: 2.5 µs against 15 µs for each of
# an image's three members.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = sum(_BLANK[100:124] + _BLANK[136:148] + b" " * 8 + _BLANK[156:])


def _member(name: str, data: bytes) -> bytes:
    encoded, size = name.encode(), b"%011o\0" % len(data)
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(encoded) + sum(size))
    header = (encoded.ljust(100, b"\0"), _BLANK[100:124], size, _BLANK[136:148], checksum)
    return b"".join((*header, _BLANK[156:], data, bytes(-len(data) % tarfile.BLOCKSIZE)))

"""A folder of images, whose first-level subfolders are the classes."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pvit.errors import PvitError
from stores.sources.base import Item, Source, class_name, file_item, is_hidden, is_image

MAX_DEPTH = 100


class Entry(NamedTuple):
    name: str
    """The path below the source. A folder's ends with a slash."""
    error: str | None = None

    @property
    def label(self) -> str | None:
        first, slash, _ = self.name.partition("/")
        return class_name(first) if slash else None

    @property
    def is_item(self) -> bool:
        return self.error is not None or not self.name.endswith("/")


class Folder(Source):
    def matches(self) -> bool:
        return self.at.path.is_dir()

    def items(self) -> Iterator[Item]:
        for entry in self.entries():
            if entry.error:
                yield Item(self.at.inside(entry.name), entry.label, b"", entry.error)
            elif entry.is_item:
                yield file_item(self.at.path / entry.name, self.at.inside(entry.name), entry.label)

    def census(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for entry in self.entries():
            counts[entry.label] += entry.is_item
        return counts

    def files(self) -> Iterator[Path]:
        return (self.at.path / entry.name for entry in self.entries())

    def watched(self) -> list[Path]:
        folders = (entry.name for entry in self.entries() if not entry.is_item)
        return [Path(self.at.shown, name) for name in folders if (self.at.path / name).is_symlink()]

    def entries(self) -> Iterator[Entry]:
        """Folders and images in sorted order. One folder's names are in memory at a time."""
        seen = {path.resolve() for path in self.at.skip}
        return self._walk("", [self.at.path.resolve()], seen)

    def _walk(self, prefix: str, chain: list[Path], seen: set[Path]) -> Iterator[Entry]:
        if len(chain) > MAX_DEPTH:
            raise PvitError(f"{self.at.shown} nests folders past the limit of {MAX_DEPTH} levels.")
        try:
            with os.scandir(chain[-1]) as listing:
                names = sorted(filter(None, map(_wanted, listing)))
        except OSError as error:
            if not prefix:
                raise PvitError(f"Cannot read {self.at.shown}: {error.strerror}.") from None
            yield Entry(prefix, error.strerror)
            return
        if prefix:
            yield Entry(prefix)
        for name in names:
            if not name.endswith("/"):
                yield Entry(prefix + name)
                continue
            folder = chain[-1] / name
            real = folder.resolve()
            if real not in seen and (real == folder or _leads_elsewhere(real, chain)):
                seen.add(real)
                yield from self._walk(prefix + name, [*chain, real], seen)


def _wanted(entry: os.DirEntry[str]) -> str | None:
    if is_hidden(entry.name):
        return None
    if entry.is_symlink() and not os.access(entry.path, os.F_OK):
        # A dead link without a suffix was probably a folder, whose loss should be reported.
        return entry.name if is_image(entry.name) or "." not in entry.name else None
    if entry.is_dir():
        return f"{entry.name}/"
    return entry.name if is_image(entry.name) else None


def _leads_elsewhere(target: Path, chain: list[Path]) -> bool:
    """False for a link that loops upwards, or to a folder that is read under its own name."""
    if any(folder.is_relative_to(target) for folder in chain):
        return False
    top = chain[0]
    return not target.is_relative_to(top) or any(map(is_hidden, target.relative_to(top).parts))

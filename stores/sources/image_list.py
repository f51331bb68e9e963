"""What the list formats share: where the listed files lie, and reading the list's lines."""

import os
import posixpath
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from pvit.names import class_name
from pvit.tables import read_lines
from stores.sources.base import Item, Source, file_item

MAX_WATCHED = 32


class Row(NamedTuple):
    path: str
    label: str | None
    group: str | None = None


class ImageList(Source):
    SUFFIXES: ClassVar[tuple[str, ...]]

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Each row, with its path as written."""

    def matches(self) -> bool:
        return self.at.path.suffix.lower() in self.SUFFIXES

    def items(self) -> Iterator[Item]:
        base, shown = self._base, self._shown_base
        for row in self._listed():
            yield file_item(base / row.path, posixpath.join(shown, row.path), row.label, row.group)

    def census(self) -> Counter[str | None]:
        return Counter(row.label and class_name(row.label) for row in self.rows())

    def files(self) -> Iterator[Path]:
        yield self.at.path
        base = self._base
        yield from (base / row.path for row in self._listed())

    def watched(self) -> list[Path]:
        """The first level below the list's base; past MAX_WATCHED, the folder that holds them."""
        paths: set[Path] = set()
        base, all_relative = self._base.absolute(), True
        for row in self._listed():
            path = Path(row.path)
            all_relative &= not path.is_absolute()
            depth = next((n for n, part in enumerate(path.parts, 1) if part != ".."), 0)
            top = path.parent if path.is_absolute() else base.joinpath(*path.parts[:depth])
            top = Path(os.path.normpath(top))
            if paths.isdisjoint(top.parents):
                paths.add(top)
            if len(paths) > MAX_WATCHED:
                paths = {Path(os.path.commonpath(list(paths)))}
        tops = sorted(path for path in paths if paths.isdisjoint(path.parents))
        if not all_relative:
            return tops
        spelled = (Path(self._shown_base, os.path.relpath(top, base)) for top in tops)
        return [Path(os.path.normpath(path)) for path in spelled]

    def lines(self) -> Iterator[str]:
        return read_lines(self.at.path, self.at.shown)

    @property
    def _base(self) -> Path:
        return self.at.root or self.at.path.parent

    @property
    def _shown_base(self) -> str:
        if self.at.root is None:
            return posixpath.dirname(self.at.shown)
        return self.at.shown_root or str(self.at.root)

    def _listed(self) -> Iterator[Row]:
        return (row._replace(path=row.path.replace("\\", "/")) for row in self.rows())

"""What the list formats share: where the listed files lie, and reading the list's lines."""

import os
import posixpath
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from pvit.errors import PvitError
from stores.sources.base import Item, Source, class_name, file_item

MAX_LINE_CHARACTERS = 100_000
MAX_WATCHED = 32


class ImageList(Source):
    SUFFIXES: ClassVar[tuple[str, ...]]

    @abstractmethod
    def rows(self) -> Iterator[tuple[str, str | None]]:
        """The path, as written, and the label of each row."""

    def matches(self) -> bool:
        return self.at.path.suffix.lower() in self.SUFFIXES

    def items(self) -> Iterator[Item]:
        base = self._base
        shown = posixpath.dirname(self.at.shown)
        if self.at.root is not None:
            shown = self.at.shown_root or str(self.at.root)
        for name, label in self._listed():
            yield file_item(base / name, posixpath.join(shown, name), label)

    def census(self) -> Counter[str | None]:
        return Counter(label and class_name(label) for _, label in self.rows())

    def files(self) -> Iterator[Path]:
        yield self.at.path
        base = self._base
        yield from (base / name for name, _ in self._listed())

    def watched(self) -> list[Path]:
        """The first level below the list's base; past MAX_WATCHED, the folder that holds them."""
        paths: set[Path] = set()
        for name, _ in self._listed():
            path = Path(name)
            depth = next((n for n, part in enumerate(path.parts, 1) if part != ".."), 0)
            top = path.parent if path.is_absolute() else self._base.joinpath(*path.parts[:depth])
            if paths.isdisjoint(top.parents):
                paths.add(Path(os.path.normpath(top)))
            if len(paths) > MAX_WATCHED:
                paths = {Path(os.path.commonpath([path.resolve() for path in paths]))}
        return sorted(path for path in paths if paths.isdisjoint(path.parents))

    def lines(self) -> Iterator[str]:
        try:
            with self.at.path.open(encoding="utf-8-sig", newline="") as stream:
                while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise PvitError(
                            f"{self.at.shown} has a line past the limit of "
                            f"{MAX_LINE_CHARACTERS:,} characters."
                        )
                    yield line
        except UnicodeDecodeError:
            raise PvitError(f"{self.at.shown} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise PvitError(f"Cannot read {self.at.shown}: {error.strerror}.") from None

    @property
    def _base(self) -> Path:
        return self.at.root or self.at.path.parent

    def _listed(self) -> Iterator[tuple[str, str | None]]:
        return ((name.replace("\\", "/"), label) for name, label in self.rows())

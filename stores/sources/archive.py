"""What tar and zip share: which members are images, their classes, and the expansion limit."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from pvit.errors import PvitError
from pvit.images import MAX_FILE_BYTES, TOO_LARGE, UnreadableImage
from stores.sources.base import Item, Source, class_name, is_hidden, is_image

MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 2**30

Parts = tuple[str, ...]


def split_name(name: str) -> Parts:
    return tuple(part for part in name.split("/") if part not in ("", "."))


@dataclass(frozen=True)
class Member:
    parts: Parts
    is_folder: bool
    size: int
    read: Callable[[], bytes]
    """Valid while the archive is being iterated. May raise UnreadableImage."""

    @property
    def name(self) -> str:
        return "/".join(self.parts)

    @property
    def is_image(self) -> bool:
        return not self.is_folder and is_image(self.parts[-1])

    def item(self, shown: str, label: str | None) -> Item:
        if self.size > MAX_FILE_BYTES:
            return Item(shown, label, b"", TOO_LARGE)
        try:
            return Item(shown, label, self.read())
        except UnreadableImage as error:
            return Item(shown, label, b"", str(error))


class Archive(Source):
    """Members are read into memory one at a time. Their names never become paths on disk."""

    @abstractmethod
    def members(self) -> Iterator[Member]:
        """Every member, in the order of reading."""

    def visible(self) -> Iterator[Member]:
        limit = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self.at.path.stat().st_size)
        total = 0
        for member in self.members():
            total += member.size + 512
            if total > limit:
                raise PvitError(
                    f"{self.at.shown} expands past the limit of {MAX_EXPANSION} times its size. "
                    "If that is right, unpack it and give the folder."
                )
            if member.parts and not any(map(is_hidden, member.parts)):
                yield member

    def items(self) -> Iterator[Item]:
        wrapper = self._wrapper
        for member in self.visible():
            if member.is_image:
                yield member.item(self.at.inside(member.name), _label(member.parts[:-1], wrapper))

    def census(self) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        wrapper = self._wrapper
        for folder, images in self._folders.items():
            if (label := _label(folder, wrapper)) is not None or images:
                counts[label] += images
        return counts

    @cached_property
    def _folders(self) -> Counter[Parts]:
        """The number of images directly in each folder."""
        folders: Counter[Parts] = Counter()
        for member in self.visible():
            folders[member.parts if member.is_folder else member.parts[:-1]] += member.is_image
        return folders

    @property
    def _wrapper(self) -> Parts:
        """The top folders that hold every image, and so are no classes."""
        levels = zip(*(folder for folder, images in self._folders.items() if images), strict=False)
        return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _label(folder: Parts, wrapper: Parts) -> str | None:
    depth = len(wrapper)
    return class_name(folder[depth]) if len(folder) > depth and folder[:depth] == wrapper else None

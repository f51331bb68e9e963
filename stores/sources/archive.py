"""What tar and zip share: which members are images, their classes, and the expansion limit."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from pvit.errors import PvitError
from pvit.formats import has_image_suffix, lacks_suffix, refusal, starts_like_image
from pvit.images import MAX_FILE_BYTES, TOO_LARGE, UnreadableImage
from pvit.names import Parts, count_classes, folder_class, is_hidden
from stores.sources.base import Item, Source

MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 2**30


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
    def has_image_suffix(self) -> bool:
        return not self.is_folder and has_image_suffix(self.parts[-1])

    @property
    def is_image(self) -> bool:
        """May read the member."""
        if self.has_image_suffix:
            return True
        unclear = not self.is_folder and lacks_suffix(self.parts[-1])
        return unclear and starts_like_image(self._content[0])

    def item(self, shown: str, label: str | None) -> Item:
        return Item(shown, label, *self._content)

    @cached_property
    def _content(self) -> tuple[bytes, str | None]:
        """The bytes, or why there are none. A second read would rewind a compressed tar."""
        if cause := TOO_LARGE if self.size > MAX_FILE_BYTES else refusal(self.parts[-1]):
            return b"", cause
        try:
            return self.read(), None
        except UnreadableImage as error:
            return b"", str(error)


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
            shown = self.at.inside(member.name)
            if member.is_image:
                label = folder_class(member.parts[len(wrapper) : -1], self.at.depth)
                yield member.item(shown, label)
            elif not member.is_folder:
                self.at.passed_over.add(shown)

    def census(self) -> Counter[str | None]:
        return count_classes(self._unwrapped(), self.at.depth)

    def top_folders(self) -> list[str]:
        return sorted({folder[0] for folder in self._unwrapped() if folder})

    def only_folder(self) -> str | None:
        """The folder that every image lies directly in, unless the archive is named after it."""
        wrapper = self._wrapper
        is_flat = all(folder == wrapper for folder, images in self._folders.items() if images)
        if wrapper and is_flat and not self.at.path.name.startswith(f"{wrapper[-1]}."):
            return wrapper[-1]
        return None

    def _unwrapped(self) -> dict[Parts, int]:
        wrapper = self._wrapper
        return {
            folder[len(wrapper) :]: images
            for folder, images in self._folders.items()
            if folder[: len(wrapper)] == wrapper
        }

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

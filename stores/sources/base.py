"""What all source formats share: the item, the contract, and which names count as images."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pvit.images import UnreadableImage, read_file

_READ = "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm pbm pnm avif"
# Photos that cannot be decoded are taken too, so that they are reported and not passed over.
IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in [*_READ.split(), "heic", "heif"])
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Whether one part of a path is something that a system or a tool left there."""
    return (name.startswith(".") and name != "..") or name in _SYSTEM_FOLDERS


def as_text(name: str) -> str:
    r"""A file name that JSON and Zarr can hold: bytes that are not UTF-8 become \xNN."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def class_name(name: str) -> str:
    """One spelling of a class, since macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", as_text(name))


def written_label(text: str) -> str | None:
    """The class of a label in a list or a shard. Blank and -1 mean none; 3.0 is 3."""
    text = text.strip()
    if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal():
        text = text[:-2]
    return None if text in ("", "-1") else text


def written_group(text: str) -> str | None:
    """The group in a list or a shard. What tables write for a missing value means none."""
    missing = text.strip().lower() in ("na", "n/a", "#n/a", "nan", "null", "none", "-")
    return None if missing else written_label(text)


@dataclass(frozen=True)
class Item:
    """One image, undecoded. Where its bytes could not be had, `error` says why."""

    path: str
    label: str | None
    data: bytes
    error: str | None = None
    group: str | None = None
    """The patient, video or lot that a list names for it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_text(self.path))
        if self.label is not None:
            object.__setattr__(self, "label", class_name(self.label))
        if self.group is not None:
            object.__setattr__(self, "group", class_name(self.group))


def file_item(file: Path, shown: str, label: str | None, group: str | None = None) -> Item:
    try:
        return Item(shown, label, read_file(file), group=group)
    except UnreadableImage as error:
        return Item(shown, label, b"", str(error), group)


@dataclass(frozen=True)
class Location:
    path: Path
    shown: str
    """`path` as the user spelled it."""
    root: Path | None = None
    """Where the paths in a list start."""
    shown_root: str | None = None
    skip: tuple[Path, ...] = ()
    """Folders that are never entered."""

    def inside(self, name: str) -> str:
        return f"{self.shown.rstrip('/')}/{name}"


class Source(ABC):
    """A format. Its module defines one subclass, which is listed in FORMATS."""

    def __init__(self, location: Location) -> None:
        self.at = location

    @abstractmethod
    def matches(self) -> bool:
        """Whether the location holds this format."""

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """Every image, in the same order each time."""

    def census(self) -> Counter[str | None] | None:
        """Images by label, 0 for an empty class folder; None if only reading them would tell."""
        return None

    def files(self) -> Iterator[Path]:
        """The files and folders whose change is a change of the source."""
        yield self.at.path

    def watched(self) -> list[Path]:
        """The paths that hold images which a walk of the source's own path would not find.

        They are relative where the user spelled the source so.
        """
        return []

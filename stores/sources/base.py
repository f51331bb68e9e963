"""What all source formats share: the item, the location and the contract."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pvit.images import UnreadableImage, read_file
from pvit.names import as_text, class_name, export_splits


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


@dataclass
class PassedOver:
    """The files that reading left out because they are not images. Hidden files do not count."""

    count: int = 0
    examples: dict[str, str] = field(default_factory=dict)
    """The first file of each of the first few suffixes."""

    def add(self, shown: str) -> None:
        self.count += 1
        if len(self.examples) < 3:
            self.examples.setdefault(Path(shown).suffix.lower(), as_text(shown))

    def __str__(self) -> str:
        files = "1 file that is no image:"
        if self.count != 1:
            files = f"{self.count:,} files that are not images, such as"
        return f"{files} {', '.join(map(repr, self.examples.values()))}"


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
    depth: int = 1
    """How many levels of folders name a class."""
    passed_over: PassedOver = field(default_factory=PassedOver)
    """Counts along while the items are read."""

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

    def top_folders(self) -> list[str]:
        """The first level of folders, where folders name the classes."""
        return []

    def split_paths(self) -> dict[str, list[str]] | None:
        """If the top folders are splits, the paths for `train` and `test`.

        For an archive they start at FOLDER, which stands for its unpacked copy.
        """
        if (splits := export_splits(self.top_folders())) is None:
            return None
        top = self.at.shown.rstrip("/") if self.at.path.is_dir() else "FOLDER"
        return {name: [f"{top}/{folder}" for folder in each] for name, each in splits.items()}

    def files(self) -> Iterator[Path]:
        """The files and folders whose change is a change of the source."""
        yield self.at.path

    def watched(self) -> list[Path]:
        """The paths that hold images which a walk of the source's own path would not find.

        They are relative where the user spelled the source so.
        """
        return []

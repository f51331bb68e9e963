"""A folder of images, whose subfolders are the classes."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pvit.folders import Entry, walk
from pvit.names import Parts, count_classes, folder_class, is_hidden
from stores.sources.base import Item, Source, file_item


class Folder(Source):
    def matches(self) -> bool:
        return self.at.path.is_dir()

    def items(self) -> Iterator[Item]:
        for entry in self.entries():
            shown, label = self.at.inside(entry.name), folder_class(entry.folder, self.at.depth)
            if entry.error:
                yield Item(shown, label, b"", entry.error)
            elif entry.kind == "image":
                yield file_item(self.at.path / entry.name, shown, label)
            elif entry.kind == "other":
                self.at.passed_over.add(shown)

    def census(self) -> Counter[str | None]:
        folders: Counter[Parts] = Counter()
        for entry in self.entries():
            folders[entry.folder] += entry.kind == "image"
        return count_classes(folders, self.at.depth)

    def top_folders(self) -> list[str]:
        return [path.name for path in self.at.path.glob("*/") if not is_hidden(path.name)]

    def files(self) -> Iterator[Path]:
        return (self.at.path / entry.name for entry in self.entries() if entry.kind != "other")

    def watched(self) -> list[Path]:
        folders = (entry.name for entry in self.entries() if entry.kind == "folder")
        return [Path(self.at.shown, name) for name in folders if (self.at.path / name).is_symlink()]

    def entries(self) -> Iterator[Entry]:
        return walk(self.at.path, self.at.shown, self.at.skip)

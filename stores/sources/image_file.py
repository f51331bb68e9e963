"""A single file. It was named on purpose, so it is tried as an image whatever its suffix."""

from collections.abc import Iterator

from stores.sources.base import Item, Source, file_item


class ImageFile(Source):
    def matches(self) -> bool:
        return True

    def items(self) -> Iterator[Item]:
        yield file_item(self.at.path, self.at.shown, None)

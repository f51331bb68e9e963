"""The images of any source, in the forms that `Bundle.teach` and `Bundle.calibrate` take."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pvit.errors import PvitError
from pvit.names import as_text
from stores.sources import Location, open_source
from stores.sources.folder import Folder
from stores.sources.image_file import ImageFile
from stores.sources.image_list import ImageList


def unlabelled(paths: Sequence[str]) -> list[str | bytes]:
    return [image for path in paths for _, image in _labelled(path, 1)]


def by_class(paths: Sequence[str], classes: Sequence[str]) -> dict[str | None, list[str | bytes]]:
    """Folders name a class to the depth that the bundle's classes have."""
    depth, images = 1 + max(name.count("/") for name in classes), defaultdict(list)
    for path in paths:
        for label, image in _labelled(path, depth):
            images[label].append(image)
    return images


def _labelled(path: str, depth: int) -> Iterator[tuple[str | None, str | bytes]]:
    """A file is given by its path, so that it need not stay in memory and messages can name it."""
    source, empty = open_source(Location(Path(path), path, depth=depth)), True
    if source.split_paths():
        raise PvitError(f"{as_text(path)} holds a data set's splits. Give one of them.")
    for item in source.items():
        if item.error:
            raise PvitError(f"Cannot read {item.path!r}: {item.error}.")
        # Path raises for a name that is too long.
        is_file = isinstance(source, Folder | ImageFile | ImageList) and os.path.isfile(item.path)  # noqa: PTH113
        empty = False
        yield item.label, item.path if is_file else item.data
    if empty:
        raise PvitError(f"{as_text(path)} holds no images.")

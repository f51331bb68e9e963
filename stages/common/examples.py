"""The images of any source, in the forms that `Bundle.teach` and `Bundle.calibrate` take."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pvit.errors import PvitError
from pvit.names import as_text, class_depth
from stores.sources import Location, Source, open_source
from stores.sources.archive import Archive
from stores.sources.folder import Folder
from stores.sources.image_file import ImageFile
from stores.sources.image_list import ImageList


def unlabelled(paths: Sequence[str]) -> list[str | bytes]:
    return [image for path in paths for _, image in _labelled(_open(path, 1), path)]


def by_class(paths: Sequence[str], classes: Sequence[str]) -> dict[str | None, list[str | bytes]]:
    """Folders name a class to the depth that the bundle's classes have."""
    images = defaultdict(list)
    for path in paths:
        source = _open(path, class_depth(classes))
        if isinstance(source, Archive) and (folder := source.only_folder()):
            raise PvitError(
                f"All images of {as_text(path)} lie in {as_text(folder)!r}, which may or may not "
                "be their class. Unpack it. Then give the folder above that one if it is a class, "
                "or else that folder itself."
            )
        for label, image in _labelled(source, path):
            images[label].append(image)
    return images


def _open(path: str, depth: int) -> Source:
    return open_source(Location(Path(path), path, depth=depth))


def _labelled(source: Source, path: str) -> Iterator[tuple[str | None, str | bytes]]:
    """A file is given by its path, so that it need not stay in memory and messages can name it."""
    empty = True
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

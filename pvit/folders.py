"""The one walk over a folder of images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pvit.errors import PvitError
from pvit.formats import HEAD_BYTES, has_image_suffix, lacks_suffix, starts_like_image
from pvit.names import Parts, is_hidden

MAX_DEPTH = 100

Kind = Literal["image", "folder", "other"]


class Entry(NamedTuple):
    name: str
    """The path below the top folder. A folder's ends with a slash."""
    kind: Kind
    error: str | None = None
    """Why a folder could not be listed. It then stands for its images, as one unreadable image."""

    @property
    def folder(self) -> Parts:
        """The folder that holds a file, or a folder itself."""
        return tuple(self.name.split("/")[:-1])


def walk(top: Path, shown: str, skip: Iterable[Path] = ()) -> Iterator[Entry]:
    """All that is not hidden, in sorted order. One folder's names are in memory at a time.

    Messages call the folder `shown`. The folders in `skip` are never entered.
    """
    return _walk(shown, "", [top.resolve()], {path.resolve() for path in skip})


def _walk(shown: str, prefix: str, chain: list[Path], seen: set[Path]) -> Iterator[Entry]:
    if len(chain) > MAX_DEPTH:
        raise PvitError(f"{shown} nests folders past the limit of {MAX_DEPTH} levels.")
    try:
        with os.scandir(chain[-1]) as listing:
            names = sorted(_describe(entry) for entry in listing if not is_hidden(entry.name))
    except OSError as error:
        if not prefix:
            raise PvitError(f"Cannot read {shown}: {error.strerror}.") from None
        yield Entry(prefix, "image", error.strerror)
        return
    if prefix:
        yield Entry(prefix, "folder")
    for name, kind in names:
        if kind != "folder":
            yield Entry(prefix + name, kind)
            continue
        folder = chain[-1] / name
        real = folder.resolve()
        if real not in seen and (real == folder or _leads_elsewhere(real, chain)):
            seen.add(real)
            yield from _walk(shown, prefix + name, [*chain, real], seen)


def _describe(entry: os.DirEntry[str]) -> tuple[str, Kind]:
    if entry.is_symlink() and not os.access(entry.path, os.F_OK):
        # A dead link without a suffix was probably a folder, whose loss should be reported.
        is_image = has_image_suffix(entry.name) or "." not in entry.name
    elif entry.is_dir():
        return f"{entry.name}/", "folder"
    else:
        is_image = has_image_suffix(entry.name) or _has_image_bytes(entry)
    return entry.name, "image" if is_image else "other"


def _has_image_bytes(entry: os.DirEntry[str]) -> bool:
    if not (lacks_suffix(entry.name) and entry.is_file()):
        return False
    try:
        with Path(entry).open("rb") as stream:
            return starts_like_image(stream.read(HEAD_BYTES))
    except OSError:
        return True  # It may be an image, so reading it reports the fault.


def _leads_elsewhere(target: Path, chain: list[Path]) -> bool:
    """False for a link that loops upwards, or to a folder that is read under its own name."""
    if any(folder.is_relative_to(target) for folder in chain):
        return False
    top = chain[0]
    return not target.is_relative_to(top) or any(map(is_hidden, target.relative_to(top).parts))

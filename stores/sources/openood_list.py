"""OpenOOD's image lists: `relative/path.jpg 12` on each line, with the label -1 for OOD."""

import re
from collections.abc import Iterator

from pvit.errors import PvitError
from stores.sources.base import is_image, written_label
from stores.sources.image_list import ImageList

_INTEGER = re.compile(r"-?[0-9]+(\.0)?")


class OpenOodList(ImageList):
    SUFFIXES = (".txt", ".lst", ".list")

    def rows(self) -> Iterator[tuple[str, str | None]]:
        for number, line in enumerate(map(str.strip, self.lines()), 1):
            if not line or line.startswith("# "):
                continue
            *path, label = line.rsplit(maxsplit=1)
            if path and _INTEGER.fullmatch(label):
                yield path[0], written_label(label)
            elif is_image(line):
                yield line, None
            else:
                raise PvitError(
                    f"{self.at.shown}, line {number}: expected a path and an integer label, such "
                    f"as `cats/1.jpg 12`, not {line[:80]!r}. For class names, use a .csv list."
                )

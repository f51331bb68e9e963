"""OpenOOD's image lists: `relative/path.jpg 12` on each line, with the label -1 for OOD."""

import re
from collections.abc import Iterator

from pvit.errors import PvitError
from pvit.formats import has_image_suffix
from stores.sources.base import written_label
from stores.sources.image_list import ImageList, Row

_INTEGER = r"-?[0-9]+(?:\.0)?"
_SEPARATOR = r"[\s,;|]+"
_LABEL_AND_MORE = re.compile(f"({_INTEGER})(?:{_SEPARATOR}.*)?")


class OpenOodList(ImageList):
    SUFFIXES = (".txt", ".lst", ".list")

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(map(str.strip, self.lines()), 1):
            if not line or line.startswith("# "):
                continue
            if (row := _row(line)) is None:
                raise PvitError(
                    f"{self.at.shown}, line {number}: expected a path and an integer label, such "
                    f"as `cats/1.jpg 12`, not {line[:80]!r}. For class names, use a .csv list."
                )
            yield row


def _row(line: str) -> Row | None:
    """A path may hold spaces and commas, so it ends with the line's last image suffix."""
    if has_image_suffix(line):
        return Row(line, None)
    for gap in reversed(list(re.finditer(_SEPARATOR, line))):
        path, rest = line[: gap.start()], line[gap.end() :]
        if has_image_suffix(path):
            found = _LABEL_AND_MORE.fullmatch(rest)
            return Row(path, written_label(found[1])) if found else None
    *start, label = line.rsplit(maxsplit=1)
    if start and re.fullmatch(_INTEGER, label) and not start[0].endswith((",", ";", "|")):
        return Row(start[0], written_label(label))
    return None

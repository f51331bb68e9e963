"""A table of paths and labels, as a script or a spreadsheet saves it."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pvit.errors import PvitError
from pvit.formats import has_image_suffix
from pvit.tables import (
    LABEL_HEADERS,
    LINES_BEFORE_HEADER,
    PATH_HEADERS,
    cells_by_delimiter,
    checked,
    column,
    header_key,
)
from stores.sources.base import written_group, written_label
from stores.sources.image_list import ImageList, Row

GROUP_HEADERS = tuple(
    f"{name}{ending}"
    for name in ("group", "patient", "subject", "participant", "lesion", "video", "clip", "lot")
    for ending in ("", "id", "name", "number", "no")
)
"""Where a list has several of these, the first here counts."""


class Layout(NamedTuple):
    skipped: int
    """Lines before the first image."""
    delimiter: str
    path: int
    label: int | None
    group: int | None
    width: int
    has_header: bool


class CsvList(ImageList):
    SUFFIXES = (".csv", ".tsv")

    def rows(self) -> Iterator[Row]:
        layout = self._layout()
        lines = islice(self.lines(), layout.skipped, None)
        reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
        for row in checked(reader, self.at.shown):
            cells = [cell.strip() for cell in row] + [""] * layout.width
            if not any(cells):
                continue
            path = cells[layout.path]
            where = f"{self.at.shown}, line {layout.skipped + reader.line_num}"
            if not path:
                raise PvitError(f"{where} has no path.")
            if any(cells[layout.width :]):
                raise PvitError(
                    f"{where} has more than {layout.width} cells. "
                    f"Put quotes round a cell that holds {layout.delimiter!r}."
                )
            if not layout.has_header and layout.width > max(2, len(row)):
                raise PvitError(
                    f"{where} has fewer cells than the first row, so its class is unclear. "
                    "Start the list with a header that names the columns `path` and `label`."
                )
            label, group = ("" if at is None else cells[at] for at in (layout.label, layout.group))
            if "\n" in path + label + group:
                raise PvitError(f"{where} ends a cell of several lines. Is a quote left open?")
            if header_key(path) not in PATH_HEADERS:
                yield Row(path, written_label(label), written_group(group))

    def _layout(self) -> Layout:
        """Find the header row, or else a first row of the form `path` or `path,label,...`."""
        above: dict[str, list[str]] = {}
        for number, line in enumerate(islice(self.lines(), LINES_BEFORE_HEADER)):
            splits = cells_by_delimiter(line)
            for delimiter, cells in splits.items():
                keys = [header_key(cell) for cell in cells]
                if (path := column(keys, PATH_HEADERS)) is not None and not any(
                    has_image_suffix(cell.strip()) for cell in cells
                ):
                    label, group = column(keys, LABEL_HEADERS), column(keys, GROUP_HEADERS)
                    return Layout(number + 1, delimiter, path, label, group, len(keys), True)
            for delimiter, cells in splits.items():
                if cells and has_image_suffix(cells[0].strip()):
                    if len(cells) > 2 and sum(map(bool, above.get(delimiter, []))) > 2:
                        raise PvitError(
                            f"The header of {self.at.shown} names no column of image paths. "
                            "Call that column `path`, and the classes' column `label`."
                        )
                    return Layout(number, delimiter, 0, 1, None, max(2, len(cells)), False)
            above = splits if line.strip() else above
        raise PvitError(
            f"{self.at.shown} has no column of image paths. Start it with the row `path,label`."
        )

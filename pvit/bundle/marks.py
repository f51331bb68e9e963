"""Read the marks that the review page saves: a CSV of `path,mark,class,digest`."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from pvit import tables
from pvit.errors import PvitError
from pvit.files import content_digest
from pvit.folders import walk
from pvit.images import UnreadableImage, read_file
from pvit.names import check_spellings, class_name, same_class

COLUMNS = ("path", "mark", "class", "digest")
MARK_HEADERS = ("mark", "verdict", "label")
# What the column of marks may hold for an image that is to be left out.
UNMARKED = ("", "error")


class Marks(NamedTuple):
    unknown: list[Path]
    known: dict[str | None, list[Path]]
    """By class. None is for the images that were given no class."""


class Row(NamedTuple):
    line: int
    path: str
    is_unknown: bool
    name: str | None
    """The class of a known image, if it has one."""
    digest: str

    @property
    def mark(self) -> str:
        return "unknown" if self.is_unknown else f"known ({self.name!r})" if self.name else "known"


def image_digest(data: bytes) -> str:
    """Tells an image from another of the same name. The prefix keeps it text in a spreadsheet."""
    return f"sha256:{content_digest(data)[:12]}"


def read_marks(path: str | os.PathLike[str], classes: Sequence[str] = ()) -> Marks:
    """The marked images, each once. `classes` are the bundle's, and settle a class's spelling.

    A relative path starts at the CSV's folder, or else at the current one. An image with a digest
    that is not in its place is looked for below the CSV's folder, by its name and digest.
    """
    table = Path(path)
    finder, marks = _Finder(table.absolute().parent), Marks([], {})
    first: dict[str, Row] = {}
    missing: list[Row] = []
    for row in _rows(table, classes):
        if (found := finder.find(row)) is None:
            missing.append(row)
            continue
        file, digest = found
        earlier = first.setdefault(digest, row)
        if earlier is row:
            files = marks.unknown if row.is_unknown else marks.known.setdefault(row.name, [])
            files.append(file)
        elif earlier.mark != row.mark:
            raise PvitError(
                f"{table} marks one image as {earlier.mark} in line {earlier.line}, and as "
                f"{row.mark} in line {row.line}: {row.path!r}. Keep one of the two marks."
            )
    if missing:
        more = f" (and {len(missing) - 1:,} more)" * (len(missing) > 1)
        raise PvitError(f"{table}, line {missing[0].line}{more}: {finder.explain(missing[0])}")
    if not first:
        raise PvitError(f"{table} marks no image as known or unknown.")
    check_spellings(filter(None, marks.known.keys() - set(classes)), str(table))
    return marks


def _rows(table: Path, classes: Sequence[str]) -> Iterator[Row]:
    skipped, delimiter, keys = _header(table)
    path_at, mark_at = (tables.column(keys, each) for each in (tables.PATH_HEADERS, MARK_HEADERS))
    others = ["" if at == mark_at else key for at, key in enumerate(keys)]
    class_at = tables.column(others, ("class", *tables.LABEL_HEADERS))
    columns = (path_at, mark_at, class_at, tables.column(keys, ("digest",)))
    lines = islice(tables.read_lines(table, str(table)), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    spelled = cache(partial(same_class, classes=classes))
    for cells in tables.checked(reader, str(table)):
        line = skipped + reader.line_num
        where = f"{table}, line {line}"
        if any(cell.strip() for cell in cells[len(keys) :]):
            raise PvitError(
                f"{where} has more than {len(keys)} cells. "
                f"Put quotes round a cell that holds {delimiter!r}."
            )
        cells += [""] * len(keys)
        path, mark, name, digest = ("" if at is None else _text(cells[at]) for at in columns)
        if mark.lower() in UNMARKED or tables.header_key(mark) in MARK_HEADERS:
            continue
        if mark.lower() not in ("known", "unknown"):
            raise PvitError(
                f"{where}: {mark!r} is no mark. Write known or unknown, or nothing to leave the "
                "image out. A known image's class goes in the column `class`."
            )
        if not path:
            raise PvitError(f"{where} has no path.")
        is_unknown = mark.lower() == "unknown"
        own = spelled(name) if name and not is_unknown else None
        yield Row(line, path, is_unknown, own, digest.lower())


def _header(table: Path) -> tuple[int, str, list[str]]:
    """The number of lines up to the header's end, the delimiter, and the header's keys."""
    lines = islice(tables.read_lines(table, str(table)), tables.LINES_BEFORE_HEADER)
    for number, line in enumerate(lines, 1):
        for delimiter, cells in tables.cells_by_delimiter(line).items():
            keys = [tables.header_key(cell) for cell in cells]
            if set(keys) & set(tables.PATH_HEADERS) and set(keys) & set(MARK_HEADERS):
                return number, delimiter, keys
    raise PvitError(f"{table} is no table of marks. Start it with the row `path,mark,class`.")


def _text(cell: str) -> str:
    """A cell without the apostrophe that kept a spreadsheet from running it."""
    guarded = cell.startswith("'") and cell[1:].startswith(tables.FORMULA_STARTS)
    return cell[1:].rstrip() if guarded else cell.strip()


class _Finder:
    """Finds the file of a row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests: dict[Path, str | None] = {}

    def find(self, row: Row) -> tuple[Path, str] | None:
        """The file and its digest."""
        for file in self._places(row):
            if (digest := self._digest(file)) and row.digest in ("", digest):
                return file, digest
        moved = self._by_name.get(_file_key(row.path), []) if row.digest else []
        return next(
            ((each, row.digest) for each in moved if self._digest(each) == row.digest), None
        )

    def explain(self, row: Row) -> str:
        """Why `find` gave nothing, and what to do."""
        places = self._places(row)
        if any(map(self._digest, places)):
            return (
                f"{row.path!r} is no longer the image that was marked. "
                "Scan again, or empty its `digest` to use it as it is now."
            )
        remedy = "Correct its path."
        if row.digest:
            remedy = "If the images have moved, put the CSV in their folder or in one above it."
        for parent in (parent for place in places for parent in place.parents):
            if os.path.isfile(parent):  # noqa: PTH113 - Path raises for a name that is too long.
                return f"{row.path!r} is inside an archive. Unpack {parent} beside the CSV."
        return f"cannot read {row.path!r}. {remedy}"

    def _places(self, row: Row) -> list[Path]:
        # `as_text` wrote each byte that is not UTF-8 as \xNN.
        raw = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), row.path)
        accents = normalize("NFC", row.path), normalize("NFD", row.path)
        spellings = dict.fromkeys([row.path, raw, row.path.replace("\\", "/"), *accents])
        return [base / text for base in (self.folder, Path.cwd()) for text in spellings]

    def _digest(self, file: Path) -> str | None:
        if file not in self._digests:
            try:
                self._digests[file] = image_digest(read_file(file))
            except UnreadableImage:
                self._digests[file] = None
        return self._digests[file]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for entry in walk(self.folder, str(self.folder)):
            if entry.kind == "image":
                files[_file_key(entry.name)].append(self.folder / entry.name)
        return files


def _file_key(path: str) -> str:
    """A file's name, alike on every system and in any case."""
    return re.split(r"[/\\]", class_name(path))[-1].strip().casefold()

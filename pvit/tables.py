"""What all readers of a table share, for tables that a script or a spreadsheet saved."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from pvit.errors import PvitError

PATH_HEADERS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img")
LABEL_HEADERS = ("label", "class", "classname", "category", "target", "labels")
# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
LINES_BEFORE_HEADER = 20
MAX_LINE_CHARACTERS = 100_000


def read_lines(path: Path, shown: str) -> Iterator[str]:
    """The lines of a UTF-8 file, which messages call `shown`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise PvitError(
                        f"{shown} has a line past the limit of {MAX_LINE_CHARACTERS:,} characters."
                    )
                yield line
    except UnicodeDecodeError:
        raise PvitError(f"{shown} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise PvitError(f"Cannot read {shown}: {error.strerror}.") from None


def cells_by_delimiter(line: str) -> dict[str, list[str]]:
    """The line's cells under each possible delimiter. Those that it holds come first."""
    return {
        delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for delimiter in sorted(",;\t|", key=lambda delimiter: delimiter not in line)
    }


def checked(rows: Iterator[list[str]], shown: str) -> Iterator[list[str]]:
    try:
        yield from rows
    except csv.Error as error:
        raise PvitError(f"{shown} is not valid CSV: {error}.") from None


def header_key(header: str) -> str:
    return re.sub(r"[\s_#-]", "", header).lower()


def column(keys: list[str], names: tuple[str, ...]) -> int | None:
    """The place of the first of `names` that is among the header's keys."""
    return next((keys.index(name) for name in names if name in keys), None)

"""CSV in which a file or class name stays text."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from pvit.files import replacing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def stream_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write the rows as they come. A missing value or None is an empty cell."""
    writer = csv.writer(stream)
    writer.writerow(map(_cell, columns))
    # Before Python 3.11.9 a bare carriage return is not quoted, and would start a new row.
    quoting = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_cell(row.get(column)) for column in columns]
        returns = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoting if returns else writer).writerow(cells)


def write_csv(
    target: Path,
    columns: Sequence[str],
    rows: Iterable[Mapping[str, Any]],
    scratch: Path | None = None,
) -> None:
    with replacing(target, scratch) as path, path.open("w", encoding="utf-8", newline="") as stream:
        stream_csv(stream, columns, rows)

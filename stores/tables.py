"""CSV in which a file or class name stays text."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from pvit.files import replacing
from pvit.tables import FORMULA_STARTS


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def stream_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write the rows as they come. A missing value or None is an empty cell."""
    writer = csv.writer(stream)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def write_csv(
    target: Path,
    columns: Sequence[str],
    rows: Iterable[Mapping[str, Any]],
    scratch: Path | None = None,
) -> None:
    with replacing(target, scratch) as path, path.open("w", encoding="utf-8", newline="") as stream:
        stream_csv(stream, columns, rows)

"""Verdicts as a table, CSV or JSON Lines, each written as it comes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from rich.cells import cell_len

from stores.tables import stream_csv

if TYPE_CHECKING:
    from pvit.bundle.results import Detection

COLUMNS = ("path", "class", "score", "p_value", "verdict", "error", "confidence")
SCAN_COLUMNS = (*COLUMNS, "group")
MAX_CLASS_WIDTH = 30
# What a terminal would obey: control codes, line separators, and changes of writing direction.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with an escape for each character that is a command, or that stdout lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def print_verdicts(results: Iterable["Detection"], classes: Sequence[str], grouped: bool) -> None:
    """The path comes last, so that no column's width waits for later rows."""
    width = min(max(cell_len(printable(name)) for name in ("class", *classes)), MAX_CLASS_WIDTH)

    def line(*cells: str) -> None:
        verdict, p_value, score, name, confidence, group, path = cells
        name = printable(name)
        padding = " " * (width - cell_len(name))
        figures = f"{verdict:7}  {p_value:>8}  {score:>10}"
        group = f"  {group:>5}" * grouped
        print(f"{figures}  {name}{padding}  {confidence:>10}{group}  {printable(path)}")

    line("verdict", "p-value", "score", "class", "confidence", "group", "path")
    for each in results:
        if each.verdict == "error":
            line(each.verdict, "", "", "", "", "", f"{each.path}  ({each.error})")
        else:
            figures = f"{each.p_value:.3g}", f"{each.score:.4g}"
            confidence = "" if each.confidence is None else f"{each.confidence:.3f}"
            name, group = str(each.class_name), str(each.group or "")
            line(each.verdict, *figures, name, confidence, group, str(each.path))


def _row(each: "Detection", columns: Sequence[str]) -> dict[str, Any]:
    values = (each.path, each.class_name, each.score, each.p_value, each.verdict, each.error)
    return dict(zip(columns, (*values, each.confidence, each.group), strict=False))


def write_verdicts(
    stream: TextIO, suffix: str, results: Iterable["Detection"], grouped: bool
) -> None:
    columns = SCAN_COLUMNS if grouped else COLUMNS
    rows = (_row(each, columns) for each in results)
    if suffix.lower() == ".csv":
        stream_csv(stream, columns, rows)
    else:
        stream.writelines(json.dumps(row) + "\n" for row in rows)

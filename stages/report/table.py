"""The paper's table: detectors by OOD sets, with FPR95 and AUROC. Also as Markdown and LaTeX."""

import re
from itertools import groupby
from typing import NamedTuple

from stores.scores import AUTO, Row, Scores

METRICS = {"fpr95": min, "auroc": max}
NO_TABLE = "No OOD set is listed, so detection is not measured."
LATEX_WORDS = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}


class Cell(NamedTuple):
    text: str
    interval: str
    best: bool


class Line(NamedTuple):
    network: str
    """Empty for `auto`, which may read several."""
    detector: str
    cells: dict[str, list[Cell]]
    """FPR95 and AUROC, by OOD set or mean."""


class Table(NamedTuple):
    sets: list[str]
    means: list[str]
    groups: list[list[Line]]
    """`auto`, then the lines of each network."""

    @property
    def columns(self) -> list[str]:
        return [*self.sets, *self.means]


def tabulate(scores: Scores, as_caught: bool = False) -> Table:
    """Figures that print the same as a column's best are all marked best.

    `as_caught` gives the share of unknown images that are caught in the place of FPR95.
    """
    by_set: dict[str, list[Row]] = {}
    for row in scores.rows:
        by_set.setdefault(row.ood_set, []).append(row)
    # With two sets or fewer, the near and far means would only repeat a column.
    by_distance = "mean-far" in by_set and len(scores.ood_sets) > 2
    means = ["mean", "mean-near", "mean-far"] if by_distance else ["mean"]
    lines: dict[tuple[str, str], Line] = {}
    for name, rows in by_set.items():
        for metric, pick in METRICS.items():
            best = f"{pick(getattr(row, metric) for row in rows):.2f}"
            for row in rows:
                value, low, high = (getattr(row, metric + end) for end in ("", "_low", "_high"))
                key = ("" if row.detector == AUTO else row.network, row.detector)
                is_best = f"{value:.2f}" == best
                if as_caught and metric == "fpr95":
                    value, low, high = 100 - value, 100 - high, 100 - low
                cell = Cell(f"{value:.2f}", f"{low:.1f}–{high:.1f}", is_best)
                lines.setdefault(key, Line(*key, {})).cells.setdefault(name, []).append(cell)
    groups = [list(group) for _, group in groupby(lines.values(), lambda line: line.network)]
    return Table(scores.ood_sets, means, groups)


def markdown(scores: Scores) -> str:
    if not scores.rows:
        return f"{NO_TABLE}\n"
    table = tabulate(scores)
    titles = [
        f"{_markdown(name)} {each}" for name in table.columns for each in ("FPR95↓", "AUROC↑")
    ]
    rows = [["network", "detector", *titles], [":--", ":--", *["--:"] * len(titles)]]
    for group in table.groups:
        for line in group:
            names = map(_markdown, (line.network, line.detector))
            rows.append([*names, *_figures(table, line, "**%s**")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(scores: Scores) -> str:
    if not scores.rows:
        return f"% {NO_TABLE}\n"
    table = tabulate(scores)
    count = len(table.columns)
    titles = (rf"\multicolumn{{2}}{{c}}{{{_latex(name)}}}" for name in table.columns)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{ll{'rr' * count}}}",
        r"\toprule",
        _latex_row("", "", *titles),
        "".join(rf"\cmidrule(lr){{{3 + 2 * n}-{4 + 2 * n}}}" for n in range(count)),
        _latex_row("Network", "Detector", *[r"FPR95$\downarrow$", r"AUROC$\uparrow$"] * count),
    ]
    for group in table.groups:
        lines.append(r"\midrule")
        for line in group:
            names = map(_latex, (line.network, line.detector))
            lines.append(_latex_row(*names, *_figures(table, line, r"\textbf{%s}")))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _figures(table: Table, line: Line, bold: str) -> list[str]:
    cells = (cell for name in table.columns for cell in line.cells[name])
    return [bold % cell.text if cell.best else cell.text for cell in cells]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub(r"[\\~^&%$#_{}<>|]", lambda sign: LATEX_WORDS.get(sign[0], f"\\{sign[0]}"), text)


def _latex_row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"

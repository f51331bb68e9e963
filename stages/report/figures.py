"""Which charts the report shows, from which results."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pvit.metrics import roc_curve
from stages.report import charts
from stages.report.charts import STROKES, Estimate, Stroke
from stages.report.results import Results, method
from stores.scores import AUTO, GUIDED, Row

LEADERS = 8
ROC_POINTS = 200


class Panel(NamedTuple):
    title: str
    uri: str
    legend: Sequence[tuple[str, Stroke]] = ()


def leaders(results: Results) -> list[Panel]:
    """The top of the ranking, and `auto` wherever it stands."""
    rows = [row for n, row in enumerate(results.ranking) if n < LEADERS or row.detector == AUTO]
    return _compare(rows, lambda row: row.detector == AUTO) if len(rows) > 1 else []


def guidances(results: Results) -> list[Panel]:
    """The guided energies, beside PViT's energy with no guidance and the prior's baselines."""
    if not results.guided:
        return []
    prior = results.catalog.guide
    others = [results.best("pvit", ["energy"]), results.best(prior, ["msp"]), results.best(prior)]
    return _compare(_distinct([*results.guided, *others]), lambda row: row in results.guided)


def distributions(results: Results) -> list[Panel]:
    if not results.ranking:
        return [Panel(AUTO, charts.distributions(results.auto_scores("test"), {}, []))]
    rows = [results.auto, results.ranking[0], results.best(results.catalog.guide), *results.guided]
    panels = []
    for row in _distinct(rows):
        known, unknown = _scores(results, row)
        notes = [f"{results.on(row, name).fpr95:.1f}% pass" for name in unknown]
        panels.append(Panel(method(row), charts.distributions(known, unknown, notes)))
    return panels


def roc_curves(results: Results) -> list[Panel]:
    """For each OOD set: `auto`, the winner, and the best of the guidances and of each side."""
    if not results.ranking:
        return []
    sides = [results.best(name) for name in (results.catalog.guide, *results.catalog.trained)]
    rows = _distinct([results.auto, results.ranking[0], results.best("pvit", GUIDED), *sides])
    drawn = list(zip(rows, STROKES, strict=False))
    panels = []
    for name in results.scores.ood_sets:
        series, legend = [], []
        for row, stroke in drawn:
            known, unknown = _scores(results, row)
            series.append((*_thin(*roc_curve(known, unknown[name])), stroke))
            legend.append((f"{method(row)} · {results.on(row, name).auroc:.2f}", stroke))
        uri = charts.lines(series, "unknown images accepted, %", "known images kept, %", roc=True)
        panels.append(Panel(name, uri, legend))
    return panels


def training(results: Results) -> list[Panel]:
    panels = []
    for key, label in {"loss": "loss", "accuracy": "accuracy, %"}.items():
        series, legend = [], []
        for (name, curves), stroke in zip(results.curves.items(), STROKES, strict=False):
            for split, style in {"train": stroke, "val": stroke._replace(dots=True)}.items():
                points = curves[split]
                series.append(([p["epoch"] for p in points], [p[key] for p in points], style))
                legend.append((f"{name}, {split}", style))
        if series:
            panels.append(Panel(key.capitalize(), charts.lines(series, "epoch", label), legend))
    return panels


def _compare(rows: Sequence[Row], stands_out: Callable[[Row], bool]) -> list[Panel]:
    panels = []
    for metric, better in {"auroc": "higher", "fpr95": "lower"}.items():
        estimates = []
        for row in rows:
            value, low, high = (getattr(row, metric + end) for end in ("", "_low", "_high"))
            colour = charts.BLUE if stands_out(row) else charts.GREY
            estimates.append(Estimate(method(row), value, low, high, colour))
        uri = charts.intervals(estimates, f"%, {better} is better")
        panels.append(Panel(f"Mean {metric.upper()}", uri))
    return panels


def _distinct(rows: Iterable[Row | None]) -> list[Row]:
    return list(dict.fromkeys(row for row in rows if row))


def _scores(results: Results, row: Row) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A detector's scores of the known images, and of each OOD set."""
    columns, sets = results.columns, results.scores.ood_sets
    unknown = {name: columns[row.network, f"ood-{name}", row.detector] for name in sets}
    return columns[row.network, "test", row.detector], unknown


def _thin(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points of a rising curve on either side of evenly spaced marks along it."""
    after = (x + y).searchsorted(np.linspace(0, 200, ROC_POINTS))
    kept = np.unique(np.concatenate([after - 1, after]).clip(0, len(x) - 1))
    return x[kept], y[kept]

"""Accuracy against the share of images that are kept, when the least confident are set aside."""

from typing import NamedTuple

import numpy as np

from stages.common.confidence import measure_confidence
from stages.report import charts
from stages.report.figures import Panel
from stages.report.results import Results

LEVELS = (0, 0.7, 0.9, 0.95, 0.99)
# In percent. Below a tenth of the images, one mistake would set the scale of the chart.
SHARES = np.arange(10, 101)


class Level(NamedTuple):
    least: float
    kept: float
    accuracy: float
    """Both in percent."""


class Section(NamedTuple):
    images: int
    fitted_on: int
    levels: list[Level]
    curves: Panel


def section(results: Results) -> Section | None:
    if (measured := measure_confidence(results.catalog, results.scores)) is None:
        return None
    levels = [
        Level(least, 100 * kept.mean(), 100 * measured.is_correct[kept].mean())
        for least in LEVELS
        if (kept := measured.confidence >= least).any()
    ]
    orders = {"by confidence": measured.confidence, "by the OOD score": measured.ood_score}
    legend = list(zip(orders, charts.STROKES, strict=False))
    series = [(SHARES, kept_accuracy(orders[name], measured.is_correct), s) for name, s in legend]
    uri = charts.lines(series, "images kept, %", "accuracy, %")
    curves = Panel("Accuracy of the images that are kept", uri, legend)
    return Section(len(measured.is_correct), measured.fitted_on, levels, curves)


def kept_accuracy(values: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """For each of SHARES, the accuracy in percent of the images with the highest values."""
    counts = np.ceil(SHARES * len(values) / 100).astype(int)
    return 100 * is_correct[np.argsort(-values, kind="stable")].cumsum()[counts - 1] / counts

"""The images that `auto` gets most wrong."""

from typing import NamedTuple

import numpy as np

from stages.common.pages import thumbnail
from stages.report.results import Results

SIDE = 144
PER_OOD_SET = 6
KNOWN = 12


class Picture(NamedTuple):
    uri: str
    path: str
    predicted: str
    label: str
    above: float
    """The share of the known test images that score lower, in percent."""


def taken_for_known(results: Results) -> dict[str, list[Picture]]:
    """For each OOD set, its highest scores."""
    return {
        name: _lowest(results, f"ood-{name}", -results.auto_scores(f"ood-{name}"), PER_OOD_SET)
        for name in results.scores.ood_sets
    }


def taken_for_unknown(results: Results) -> list[Picture]:
    return _lowest(results, "test", results.auto_scores("test"), KNOWN)


def _lowest(results: Results, split: str, keys: np.ndarray, count: int) -> list[Picture]:
    network, known = results.scores.choice.classifier, results.auto_scores("test")
    pictures = []
    for row in np.argsort(keys, kind="stable")[:count]:
        path, _, data = results.catalog.split(split).image(row)
        predicted = results.class_name(network, split, row)
        label = results.class_name(network, split, row, "labels")
        above = 100 * float(np.mean(known < results.auto_scores(split)[row]))
        pictures.append(Picture(thumbnail(data, SIDE), path, predicted, label, above))
    return pictures

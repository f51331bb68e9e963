"""The confidence that the bundle has, on the test images that may measure it."""

from typing import NamedTuple

import numpy as np
import torch

from pvit.fitting.confidence import answers, fit_confidence
from stages.common.catalog import Catalog
from stages.common.rows import open_rows
from stages.common.scores import threshold_of
from stores.scores import AUTO, Scores


class Measured(NamedTuple):
    """Each array has one value for each group of `test` that has a label and was not fitted on."""

    fitted_on: int
    is_correct: np.ndarray
    confidence: np.ndarray
    odds: np.ndarray
    """The log-odds of the softmax's top probability."""
    ood_score: np.ndarray


def measure_confidence(catalog: Catalog, scores: Scores) -> Measured | None:
    """None with one class, or with no labelled test image."""
    classifier, threshold = scores.choice.classifier, threshold_of(catalog, scores).threshold
    rows = open_rows(catalog, ("val", "test"), [classifier])
    if (confidence := fit_confidence(rows, classifier, threshold)) is None:
        return None
    used = threshold.rows if threshold.split == "test" else []
    rest = np.setdiff1d(rows.splits["test"].counted, used)
    kept, odds, is_correct = answers(rows.networks[classifier], "test", rest)
    if not len(kept):
        return None
    ood_score = scores.columns(catalog.workspace.scores)[classifier, "test", AUTO][kept]
    probabilities = confidence.from_odds(torch.from_numpy(odds)).numpy()
    return Measured(confidence.images, is_correct, probabilities, odds, ood_score)

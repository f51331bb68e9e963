"""Fit the probability that a class is right, on labelled images new to the classifier."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from pvit.bundle.format import Threshold
from pvit.confidence import Confidence, log_odds
from pvit.fitting.rows import NetworkRows, Rows

LOG_SLOPE_BOUNDS = (-7.0, 4.0)


class Answers(NamedTuple):
    """A classifier's answers for the labelled images among some rows of a split."""

    rows: np.ndarray
    odds: np.ndarray
    """The log-odds of the softmax's top probability."""
    is_correct: np.ndarray


def answers(network: NetworkRows, split: str, rows: np.ndarray) -> Answers:
    """Reads the split in batches, and keeps only those of `rows` that have a label."""
    parts, start = [], 0
    for batch in network.outputs[split]:
        positions, start = np.arange(start, start + len(batch)), start + len(batch)
        labels = batch.arrays()["labels"].numpy(force=True)
        wanted = np.isin(positions, rows) & (labels >= 0)
        logits = batch.logits.detach().cpu()[torch.from_numpy(wanted)]
        is_correct = logits.argmax(dim=1).numpy() == labels[wanted]
        parts.append(Answers(positions[wanted], log_odds(logits).numpy(), is_correct))
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def fit_confidence(rows: Rows, classifier: str, threshold: Threshold) -> Confidence | None:
    """None with one class, where no answer can be wrong. With no labelled image, the identity."""
    network = rows.networks[classifier]
    if len(network.spec.classes) < 2:
        return None
    for split, unseen in _unseen(rows, network, threshold):
        if len(unseen) and len((found := answers(network, split, unseen)).rows):
            return platt(found.odds, found.is_correct)
    return Confidence()


def _unseen(
    rows: Rows, network: NetworkRows, threshold: Threshold
) -> Iterator[tuple[str, np.ndarray]]:
    """The splits and rows that may serve, best first. The rest of `test` is left for measuring."""
    if threshold.split == "test":
        yield "test", np.array(threshold.rows)
    if rows.val_was_seen:
        yield "calibration", rows.splits["calibration"].counted
    # Where `test` had to set the threshold, a classifier that came trained may have seen `val`.
    elif not (threshold.split == "test" and network.own_head):
        yield "val", rows.splits["val"].counted


def platt(odds: np.ndarray, is_correct: np.ndarray) -> Confidence:
    """Minimise `Σ log loss + (log² slope + bias²) / 2`.

    The penalty pulls towards the identity, so few images or no mistakes give a moderate fit.
    """

    def loss(solution: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(solution[0]) * odds
        fitted = scaled + solution[1]
        errors = expit(fitted) - is_correct
        total = np.logaddexp(0, np.where(is_correct, -fitted, fitted)).sum()
        gradient = np.array([errors @ scaled, errors.sum()])
        return total + solution @ solution / 2, gradient + solution

    bounds = [LOG_SLOPE_BOUNDS, (None, None)]
    log_slope, bias = minimize(loss, np.zeros(2), method="L-BFGS-B", jac=True, bounds=bounds).x
    return Confidence(slope=np.exp(log_slope), bias=bias, images=len(odds))

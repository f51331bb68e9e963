"""A linear head for the user's classes, fitted on features that are already computed."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from pvit.outputs import Head
from stages.progress import progress
from stores.outputs import Chunk

# scikit-learn's C, for centred features whose root mean square is 1, from strong to weak.
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
MOST_ROWS = 20_000
LEAST_CAP = 50


class Sample(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.features[rows], self.labels[rows])


def collect(chunks: Iterable[Chunk], classes: int, most: int = MOST_ROWS) -> Sample:
    """The first labelled rows of each class: about `most` in all, or 50 a class if that is more."""
    cap, counts, kept = max(LEAST_CAP, most // classes), np.zeros(classes, int), []
    for chunk in chunks:
        labels = np.asarray(chunk["labels"])
        order = np.argsort(labels, kind="stable")
        earlier = np.empty_like(labels)
        earlier[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
        rows = (labels >= 0) & (counts[labels] + earlier < cap)
        counts += np.bincount(labels[rows], minlength=classes)
        kept.append(Sample(np.asarray(chunk["features"]), labels).take(rows))
    return Sample(*(np.concatenate(column) for column in zip(*kept, strict=True)))


def fit_head(train: Sample, val: Sample, classes: int) -> Head:
    """Logistic regression, with the penalty that gives the least log loss on `val`."""
    centre = train.features.mean(axis=0)
    scaled = train.features - centre
    scale = float(scaled.std()) or 1.0
    scaled /= scale
    model = LogisticRegression(max_iter=200, tol=1e-3, warm_start=True)
    known = val.take(np.isin(val.labels, train.labels))
    features, labels = torch.from_numpy(known.features), torch.from_numpy(known.labels)
    fits: list[tuple[float, Head]] = []
    for penalty in progress("fit a head", PENALTIES, unit="penalties"):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=penalty).fit(scaled, train.labels)
        head = _as_head(model, centre, scale, classes)
        fits.append((float(torch.nn.functional.cross_entropy(head(features), labels)), head))
        if len(fits) > 1 and fits[-1][0] >= fits[-2][0]:
            break
    return min(fits, key=lambda fit: fit[0])[1]


def _as_head(model: LogisticRegression, centre: np.ndarray, scale: float, classes: int) -> Head:
    weights = model.coef_ / scale
    biases = model.intercept_ - weights @ centre
    if len(model.classes_) == 2:  # One row of log odds stands for both classes.
        weights, biases = np.concatenate([-weights, weights]) / 2, np.append(-biases, biases) / 2
    head = Head(torch.zeros(classes, len(centre)), torch.zeros(classes))
    head.weight[model.classes_] = torch.tensor(weights, dtype=torch.float32)
    head.bias[model.classes_] = torch.tensor(biases, dtype=torch.float32)
    return head

"""A linear head for the user's classes, fitted on features that are already computed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from pvit.fitting.rare import typical_size
from pvit.outputs import Head, ranks_in_class
from pvit.progress import progress

# The inverse penalties to try, for centred features whose root mean square is 1.
C_VALUES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
MAX_ROWS = 20_000
MAX_VALUES = 2**27  # Bounds the memory for very wide features.
MIN_CLASS_ROWS = 50
BLOCK_ROWS = 1024


class Sample(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.features[rows], self.labels[rows])


def collect(
    chunks: Iterable[Mapping[str, np.ndarray]], classes: int, max_rows: int = MAX_ROWS
) -> Sample:
    """The first labelled rows of each class: about `max_rows` in all, but at least 50 a class."""
    counts, kept = np.zeros(classes, int), []
    for chunk in chunks:
        cap = max(
            MIN_CLASS_ROWS, min(max_rows, MAX_VALUES // chunk["features"].shape[1]) // classes
        )
        labels = np.asarray(chunk["labels"])
        rows = (labels >= 0) & (counts[labels] + ranks_in_class(labels) < cap)
        counts += np.bincount(labels[rows], minlength=classes)
        kept.append(Sample(np.asarray(chunk["features"]), labels).take(rows))
    return Sample(*(np.concatenate(column) for column in zip(*kept, strict=True)))


def fit_head(train: Sample, val: Sample, classes: int) -> Head:
    """Logistic regression, with the penalty that gives the least log loss on `val`.

    One class needs no fit, and gets a head of zeros.
    """
    if classes == 1:
        return Head(torch.zeros(1, train.features.shape[1]), torch.zeros(1))
    present, labels = map(torch.from_numpy, np.unique(train.labels, return_inverse=True))
    features = torch.from_numpy(train.features).float()
    centre = features.mean(dim=0)
    scale = float((features - centre).std(correction=0)) or 1.0
    rows = F.pad((features - centre) / scale, (0, 1), value=1.0)
    # In float32 the search's path depends on the number of threads. Many classes need its speed.
    rows = rows.double() if len(present) <= 100 else rows
    known, truth = map(torch.from_numpy, val.take(np.isin(val.labels, train.labels)))
    # A class's gradient shrinks with its share of the rows, so many classes need a finer tolerance.
    options = {"maxiter": 200, "gtol": min(1e-3, 0.1 / len(present))}
    counts = labels.bincount()
    # A class with under half the typical number of rows counts as if it had that many.
    weights = (typical_size(counts.numpy()) / 2 / counts).clamp_min(1).to(rows.dtype)
    solution = np.zeros(len(present) * rows.shape[1])
    fits: list[tuple[float, Head]] = []
    for c in progress("fit a head", C_VALUES, unit="penalties"):
        data = (rows, labels, weights, c)
        solution = minimize(_loss, solution, data, "L-BFGS-B", jac=True, options=options).x
        table = torch.from_numpy(solution).float().view(len(present), -1)
        head = Head(torch.zeros(classes, len(centre)), torch.zeros(classes))
        head.weight[present] = table[:, :-1] / scale
        head.bias[present] = table[:, -1] - head.weight[present] @ centre
        fits.append((float(F.cross_entropy(head(known), truth)), head))
        if len(fits) > 1 and fits[-1][0] >= fits[-2][0]:
            break
    return min(fits, key=lambda fit: fit[0])[1]


def _loss(
    solution: np.ndarray, rows: Tensor, labels: Tensor, weights: Tensor, c: float
) -> tuple[float, np.ndarray]:
    """`(Σ weight · cross-entropy + ‖W‖² / 2C) / N` and its gradient. Rows end in 1, for the bias.

    It works in blocks that fit the CPU's cache, and on all cores. scikit-learn would use one.
    """
    table = torch.from_numpy(solution).to(rows.dtype).view(-1, rows.shape[1])
    gradient = F.pad(table[:, :-1], (0, 1)) / c
    loss = float((gradient * table).sum()) / 2
    for block, truth in zip(rows.split(BLOCK_ROWS), labels.split(BLOCK_ROWS), strict=True):
        errors = (block @ table.T).log_softmax(dim=1)
        loss += float(F.nll_loss(errors, truth, weights, reduction="sum"))
        errors.clamp_min_(-50).exp_()  # Subnormal numbers would slow the product down.
        errors[torch.arange(len(truth)), truth] -= 1
        gradient.addmm_(errors.mul_(weights[truth, None]).T, block)
    return loss / len(rows), gradient.flatten().double().numpy() / len(rows)

"""Tell a change of the whole batch, such as a darker camera, from new kinds of image."""

import torch
from torch import Tensor

from pvit.bundle.kernel import class_means
from pvit.bundle.together import Points
from pvit.detectors.numerics import unit

MIN_ROWS = 20
# A row has moved if it lies further along the batch's shift than this share of calibration rows.
FAR = 0.9
MIN_MOVED = 0.65
MIN_LIKENESS = 0.6


def has_drifted(known: Points, calibration: Points, batch: Points) -> bool:
    """Whether most rows have moved one way, and apart from that still resemble their classes.

    Each class is judged along the other classes' shift, so one new kind cannot pass for drift, and
    a batch of one class never does.
    """
    if len(batch.labels) < MIN_ROWS or not len(calibration.labels):
        return False
    classes = 1 + max(int(side.labels.max()) for side in (known, calibration, batch))
    means = unit(class_means(known.rows.float(), known.labels, classes))
    new, old = (_without(side.rows, means[side.labels]) for side in (batch, calibration))
    votes = batch.labels.bincount(minlength=classes).sqrt()
    shifts = class_means(new, batch.labels, classes) * votes[:, None]
    others = unit(shifts.sum(dim=0) - shifts)
    far = torch.linalg.vecdot(old, others[calibration.labels]).quantile(FAR)
    moved = torch.linalg.vecdot(new, others[batch.labels]) > far.clamp_min(0)
    if moved.float().mean() < MIN_MOVED:
        return False
    shift = unit(new.mean(dim=0, keepdim=True))

    def likeness(rows: Tensor, labels: Tensor) -> float:
        return float(torch.linalg.vecdot(unit(_without(rows, shift)), means[labels]).mean())

    return likeness(batch.rows[moved], batch.labels[moved]) >= MIN_LIKENESS * likeness(*calibration)


def _without(rows: Tensor, directions: Tensor) -> Tensor:
    """Rows less their parts along directions of unit length."""
    return rows - (rows * directions).sum(dim=1, keepdim=True) * directions

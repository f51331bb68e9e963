"""Keep a class with few training images from being flagged for that alone.

Detectors score an image by how well the training images cover it, so they give low scores to a
whole rare class. Its images still lie near their class's mean, which gives them a second score.
"""

import numpy as np
import torch
from scipy.special import stdtrit

from pvit.combination import Floor

MAX_RARE_IMAGES = 30
RARE_RATIO = 4
MIN_IMAGES = 3
# The share of a rare class that its own score should keep above the threshold.
KEPT = 0.9
# The share of other classes' images that may pass as one of the rare classes.
MAX_LET_IN = 0.5


def typical_size(counts: np.ndarray) -> float:
    """The size of the median image's class."""
    return float(np.median(np.repeat(counts, counts)))


def rare_classes(counts: np.ndarray) -> np.ndarray:
    """The positions of the classes that have few images, and far fewer than is typical."""
    limit = min(MAX_RARE_IMAGES, typical_size(counts) / RARE_RATIO) if counts.any() else 0
    return np.flatnonzero((counts > 0) & (counts < limit))


def fit_floor(
    features: np.ndarray, labels: np.ndarray, rare: np.ndarray, level: float, spread: float
) -> Floor | None:
    """A least score for images near a rare class's mean: `level + spread · (cos − cut) / σ`.

    `level` is a low score of known images and `spread` their deviation. Each member's cosine to
    the mean of the others gives σ, and by Student's t the `cut` that keeps KEPT of new members.
    """
    rows, directions, offsets = _unit(features), [], []
    for label in rare:
        members = rows[labels == label]
        if (count := len(members)) < MIN_IMAGES:
            continue
        total = members.sum(axis=0)
        cosines = (members * _unit(total - members)).sum(axis=1)
        others = rows[labels != label] @ _unit(total)
        # A few members can agree by chance, which must not make the score steep.
        deviation = max(cosines.std(ddof=1), others.std() / 4, 1e-6)
        cut = cosines.mean() - stdtrit(count - 1, KEPT) * deviation * np.sqrt(1 + 1 / count)
        cut = max(cut, np.quantile(others, 1 - MAX_LET_IN / len(rare)))
        directions.append(_unit(total) * spread / deviation)
        offsets.append(level - cut * spread / deviation)
    if not directions:
        return None
    return Floor(torch.tensor(np.array(directions)).float(), torch.tensor(offsets).float())


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12)

"""Group the flagged images of a batch into kinds."""

import numpy as np
import torch
from torch import Tensor

from pvit.bundle.kernel import BLOCK_ROWS, class_means
from pvit.bundle.rows import spaced
from pvit.bundle.together import Points
from pvit.detectors.numerics import unit

MIN_GROUP = 3
MAX_CLUSTERED = 2_000
# Images are one kind if they are this share as alike as the images of a known class.
LIKENESS = 0.8
MIN_COSINE = 0.15


def find_kinds(rows: Tensor, known: Points) -> list[list[int]]:
    """Positions in `rows` (N, D): the largest kind first, and in each the most typical row first.

    A row that is like too few others is in no kind. Average linkage runs on a bounded sample, and
    each other row joins the kind that it is most like.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if len(rows) < MIN_GROUP:
        return []
    least, sampled = (
        max(LIKENESS * _within_classes(known), MIN_COSINE),
        spaced(len(rows), MAX_CLUSTERED),
    )
    sample = unit(rows[sampled].float())
    distances = squareform((1 - sample @ sample.T).clamp_min(0).numpy(), checks=False)
    found = (
        torch.from_numpy(fcluster(linkage(distances, "average"), 1 - least, "distance")).long() - 1
    )
    means = class_means(sample, found)
    nearest = [(block.float() @ means.T).max(dim=1) for block in rows.split(BLOCK_ROWS)]
    cosines, kinds = (torch.cat(column) for column in zip(*nearest, strict=True))
    kinds[cosines < least] = -1
    kinds[sampled], cosines[sampled] = found, (sample * means[found]).sum(dim=1)
    order = cosines.argsort(descending=True, stable=True).numpy()
    ordered = kinds.numpy()[order]
    numbers, sizes = np.unique(ordered[ordered >= 0], return_counts=True)
    groups = [order[ordered == number].tolist() for number in numbers[sizes >= MIN_GROUP]]
    return sorted(groups, key=len, reverse=True)


def _within_classes(known: Points) -> float:
    """The mean cosine of two different training images of one class."""
    counts = known.labels.bincount()
    squares = class_means(known.rows.float(), known.labels).square().sum(dim=1)
    pairs = (counts * squares - 1)[counts > 1] / (counts - 1)[counts > 1]
    return float(pairs.mean()) if len(pairs) else 0.0

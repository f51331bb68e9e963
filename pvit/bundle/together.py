"""Score a batch together with the calibration images, so that a repeated new kind stands out.

Nothing here knows which rows of that mixture are calibration images. They therefore stay
exchangeable with the batch's known images, and p-values stay valid.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pvit.bundle.kernel import Ridge, centre_and_spread
from pvit.bundle.rows import spaced


@dataclass(frozen=True)
class ScanSettings:
    """The defaults were chosen on held-out training classes, by benchmarks/detection."""

    sharpness: float = 2.0
    penalty: float = 1.0
    landmarks: int = 512
    match_classes: bool = True
    """Weigh each class alike in the mixture and the training rows."""
    evidence: tuple[float, float] = (2.0, 4.0)
    """From the first value the batch starts to count, and from the second it counts in full."""
    excess_weight: float = 0.5
    rounds: int = 3
    cut: float = 2.0
    """Rows this many deviations below the median get a target of one half."""
    weight: float = 1.0
    hinge: float = 0.0


class Points(NamedTuple):
    rows: Tensor
    """(N, D), as `Space` joins them."""
    labels: Tensor


def score_together(
    known: Points, mixture: Points, scores: Tensor, frozen: int, settings: ScanSettings
) -> tuple[Tensor, float]:
    """The mixture's new scores, and the evidence that it holds what the training rows lack.

    The first `frozen` columns come from networks that were not trained on `known`.
    """
    count, centre_spread = len(known.labels), centre_and_spread(scores)
    standard = ((scores - centre_spread[0]) / centre_spread[1]).float()
    rows = torch.cat([known.rows, mixture.rows])
    weights = _weights(known.labels, mixture.labels) if settings.match_classes else None
    weights = torch.ones(len(rows)) if weights is None else weights
    landmarks = _landmarks(count, scores, settings.landmarks)

    def ridge(width: int) -> Ridge:
        return Ridge(rows[:, :width], landmarks, weights, settings.sharpness, settings.penalty)

    first = ridge(frozen or rows.shape[1])
    sides = torch.cat([-torch.ones(count), torch.ones(len(scores))])
    sides -= (sides * weights).sum() / weights.sum()
    excess = first.left_out(sides)
    excess = _standardised(excess, excess[:count])
    tail = weights * (excess - 1).clamp(0, 3)
    evidence = float((tail * sides).sum() / (tail * sides).norm().clamp_min(1e-6))
    low, high = settings.evidence
    if not (trust := min(max((evidence - low) / (high - low), 0.0), 1.0)):
        return scores, evidence
    second = ridge(rows.shape[1]) if 0 < frozen < rows.shape[1] else first
    term = start = settings.excess_weight * excess[count:]
    for _ in range(settings.rounds):
        lowness = -_standardised(standard - term, standard - term)
        targets = torch.cat([torch.zeros(count), torch.sigmoid(2 * (lowness - settings.cut))])
        likeness = second.left_out(targets)
        likeness = _standardised(likeness, likeness[:count])[count:]
        term = start + settings.weight * (likeness - settings.hinge).clamp_min(0)
    return scores - trust * centre_spread[1] * term.to(scores), evidence


def _standardised(values: Tensor, reference: Tensor) -> Tensor:
    centre, spread = centre_and_spread(reference)
    return (values - centre) / spread


def _weights(known: Tensor, mixture: Tensor) -> Tensor:
    """Each class's larger side is weighed down to its smaller one.

    Otherwise a batch with much of one known class would look like a new kind.
    """
    classes = int(max(known.max(), mixture.max())) + 1
    ours, theirs = (side.bincount(minlength=classes) + 2.0 for side in (known, mixture))
    least = ours.minimum(theirs)
    return torch.cat([(least / ours)[known], (least / theirs)[mixture]])


def _landmarks(known: int, scores: Tensor, limit: int) -> Tensor:
    """A quarter are training rows. The others go by rank, and lie closest among the low scores."""
    ranks = (torch.linspace(0, 1, limit - limit // 4) ** 2 * (len(scores) - 1)).long()
    ranks = ranks.maximum(torch.arange(len(ranks))).clamp_max(len(scores) - 1).unique()
    return torch.cat([spaced(known, limit - len(ranks)), known + scores.argsort()[ranks]])

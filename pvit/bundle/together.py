"""Score a batch together with the calibration images, so that a repeated new kind stands out.

Nothing here knows which rows of that mixture are calibration images. They therefore stay
exchangeable with the batch's known images, and p-values stay valid.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pvit.bundle.kernel import SHRINKAGE, Ridge, Stacked, blocks, centre_and_spread, class_means
from pvit.bundle.rows import spaced

# Rows are copies if they are more alike than this share of training rows are to their nearest.
COPY_QUANTILE, MIN_COPY_COSINE = 0.99, 0.5


@dataclass(frozen=True)
class ScanSettings:
    """The defaults were chosen on held-out training classes, by benchmarks/detection."""

    shrinkage: float = SHRINKAGE
    match_classes: bool = True
    """Weigh each class alike in the mixture and in the training rows."""
    merge_copies: bool = True
    sharpness: float = 3.0
    penalty: float = 2.0
    landmarks: int = 512
    excess_weight: float = 0.5
    neighbours: int = 10
    candidates: int = 4096
    """The most rows of the mixture among which neighbours are sought."""
    rounds: int = 6
    cut: float = 1.0
    """A row this many deviations below the median score has a suspicion of one half."""
    hinge: float = 0.3
    """The neighbours' suspicion counts above this."""
    weight: float = 15.0
    crowded: float = 0.7
    """A row whose neighbours' suspicion is above this lies in a crowd of low scores."""
    evidence: tuple[float, float] = (0.002, 0.012)
    """The shares of such rows from which the batch starts to count, and counts in full."""
    split_calibration: bool = True
    """Where the calibration images have another source, half of them replace the training rows."""
    split_hinge: float = 0.4
    split_evidence: tuple[float, float] = (0.01, 0.04)
    """A stricter `hinge` and `evidence` for that case, where groups of known images score low."""


class Points(NamedTuple):
    rows: Tensor
    """(N, D), as `Space` joins them."""
    labels: Tensor


def score_together(
    rows: Stacked, labels: Tensor, known: int, scores: Tensor, copies: float, settings: ScanSettings
) -> Tensor:
    """The mixture's new scores. The first `known` rows are known images, and it is the rest.

    Near-copies, such as the frames of a video, count as one row, as they do in calibration.
    They have a cosine above `copies`.
    """
    firsts = torch.arange(len(scores))
    if settings.merge_copies:
        firsts = _first_copies(rows, known, scores.argsort(), copies, settings.candidates)
    different, place = firsts.unique(return_inverse=True)
    wanted = torch.cat([torch.arange(known), known + different])
    means = class_means(scores[:, None], place)[:, 0]
    return scores + _changes(rows.take(wanted), labels[wanted], known, means, settings)[place]


def copy_cosine(different: Tensor) -> float:
    """The cosine above which two rows are near-copies, from rows (N, D) that are none."""
    nearest = (different.float() @ different.float().T).fill_diagonal_(-1).amax(dim=1)
    return max(float(nearest.quantile(COPY_QUANTILE)), MIN_COPY_COSINE)


def _first_copies(
    rows: Stacked, known: int, order: Tensor, least: float, candidates: int
) -> Tensor:
    """For each mixture row, the lowest-scoring candidate that it is a copy of, or else itself."""
    sampled = order[spaced(len(order), candidates)]
    bank = rows[known + sampled]
    alike = ((rows[block] @ bank.T > least).max(dim=1) for block in blocks(known, len(rows)))
    found, first = map(torch.cat, zip(*alike, strict=True))
    firsts = torch.where(found, sampled[first], torch.arange(len(order)))
    return firsts[firsts]


def _changes(
    rows: Stacked, labels: Tensor, known: int, scores: Tensor, settings: ScanSettings
) -> Tensor:
    """A row loses score where the mixture is denser than the training rows, and where its
    neighbours score low. Unless that uncovers a crowd of low scores, nothing changes."""
    weights = torch.ones(len(labels))
    if settings.match_classes:
        weights = _weights(*labels.tensor_split([known]))
    centre, spread = centre_and_spread(scores)
    alone, order = ((scores - centre) / spread).float(), scores.argsort()
    excess = _excess(rows, known, order, weights, settings)
    neighbours, shares = _neighbours(rows, known, order, weights, settings)
    together = start = alone - settings.excess_weight * excess
    for _ in range(settings.rounds):
        suspicion = torch.sigmoid(-_standardised(together, together) - settings.cut)
        around = (torch.cat([torch.zeros(known), suspicion])[neighbours] * shares).sum(dim=1)
        together = start - settings.weight * (around - settings.hinge).clamp_min(0)
    crowded, (low, high) = float((around > settings.crowded).float().mean()), settings.evidence
    trust = min(max((crowded - low) / (high - low), 0.0), 1.0)
    return trust * spread * (together - alone).to(scores)


def _excess(
    rows: Stacked, known: int, order: Tensor, weights: Tensor, settings: ScanSettings
) -> Tensor:
    """Each mixture row's left-out prediction of "is in the mixture", standardised."""
    landmarks = _landmarks(known, order, settings.landmarks)
    ridge = Ridge(rows, landmarks, weights, settings.sharpness, settings.penalty)
    sides = torch.cat([-torch.ones(known), torch.ones(len(order))])
    predictions = ridge.left_out(sides - (sides * weights).sum() / weights.sum())
    return _standardised(predictions[known:], predictions[:known])


def _neighbours(
    rows: Stacked, known: int, order: Tensor, weights: Tensor, settings: ScanSettings
) -> tuple[Tensor, Tensor]:
    """Each mixture row's nearest other rows (N, k), and their shares, which fall with the rank."""
    sampled = order[spaced(len(order), settings.candidates)]
    candidates = torch.cat([torch.arange(known), known + sampled])
    bank, count = rows[candidates], min(settings.neighbours, len(candidates) - 1)
    # A sampled row stands for those that were passed over.
    weights = torch.cat([weights[:known], weights[known:] * len(order) / len(sampled)])
    parts = []
    for block in blocks(known, len(rows)):
        nearest = candidates[(rows[block] @ bank.T).topk(count + 1).indices]
        # A row is its own nearest, if it is a candidate.
        others = (nearest == block[:, None]).int().argsort(dim=1, stable=True)[:, :count]
        parts.append(nearest.gather(1, others))
    shares = weights[neighbours := torch.cat(parts)] / (torch.arange(count) + 2)
    return neighbours, shares / shares.sum(dim=1, keepdim=True)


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


def _landmarks(known: int, order: Tensor, limit: int) -> Tensor:
    """A quarter are training rows. The others go by rank, and lie closest among the low scores."""
    ranks = (torch.linspace(0, 1, limit - limit // 4) ** 2 * (len(order) - 1)).long()
    ranks = ranks.maximum(torch.arange(len(ranks))).clamp_max(len(order) - 1).unique()
    return torch.cat([spaced(known, limit - len(ranks)), known + order[ranks]])

"""Judge the rows of a batch: p-values, flags, kinds, the share of unknown images, and drift."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pvit.bundle.kernel import Space
from pvit.bundle.lessons import Lessons, answer
from pvit.bundle.rows import FeatureRows, Kept
from pvit.bundle.together import Points, ScanSettings, score_together
from pvit.calibration import p_values

# The share of unknown images is read from the p-values above this.
SHARE_LEVEL = 0.25
DRIFT_SHARE = 0.3


class Share(NamedTuple):
    """An estimate from 0 to 1, with a 95% range."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"about {self.estimate:.0%} ({self.low:.0%} to {self.high:.0%})"


class Judged(NamedTuple):
    """Rows after any lessons, in the compact form that a large batch is held in."""

    rows: Tensor
    labels: Tensor
    scores: Tensor
    taught: Tensor
    """Whether known examples gave the class."""


class Scanner:
    """All of `scan` that comes after the networks."""

    def __init__(self, kept: Kept, lessons: Lessons | None = None) -> None:
        self.space, self.lessons = Space.of(kept.known.features), lessons
        self.known = Points(self.space(kept.known.features).half(), kept.known.labels)
        self.frozen = self.space.width(kept.frozen)
        self.calibration = self.judge(kept.calibration)

    def judge(self, rows: FeatureRows) -> Judged:
        assert rows.scores is not None
        scores, labels, confidence = answer(self.lessons, rows.features, rows.scores, rows.labels)
        return Judged(self.space(rows.features).half(), labels, scores.double(), confidence >= 0)

    def scores(self, batch: Judged, settings: ScanSettings | None = None) -> tuple[Tensor, Tensor]:
        """The batch's scores and p-values.

        Images of a taught class keep their scores: the training rows lack them, yet they are known.
        """
        rows, labels, scores, taught = map(torch.cat, zip(self.calibration, batch, strict=True))
        if (rest := ~taught).any():
            mixture = Points(rows[rest], labels[rest])
            del rows
            scores[rest], _ = score_together(
                self.known, mixture, scores[rest], self.frozen, settings or ScanSettings()
            )
        calibration, scores = scores.tensor_split([len(self.calibration.scores)])
        return scores, p_values(calibration.sort().values, scores)

    def has_drifted(self, batch: Judged, share: Share) -> bool:
        return share.low > DRIFT_SHARE and len(batch.labels.unique()) > 1


def discovery_level(p: Tensor, rate: float) -> float:
    """Benjamini-Hochberg: the largest p-value to flag, or 0."""
    ordered = p.sort().values
    passing = ordered[ordered * len(p) <= rate * torch.arange(1, len(p) + 1, dtype=p.dtype)]
    return float(passing[-1]) if len(passing) else 0.0


def unknown_share(p: Tensor, calibration_images: int) -> Share:
    """Storey's estimate: known images have uniform p-values, and unknown ones seldom high ones.

    The range allows for chance in the batch and in the calibration images.
    """
    if not len(p):
        return Share(0.0, 0.0, 1.0)
    levels = calibration_images + 1
    expected = 1 - math.floor(SHARE_LEVEL * levels) / levels
    high = int((p > SHARE_LEVEL).sum())
    known, smoothed = high / len(p) / expected, (high + 2) / (len(p) + 4)
    variance = smoothed * (1 - smoothed) / (len(p) + 4) / expected**2
    margin = 1.96 * math.sqrt(variance + known**2 * (1 - expected) / expected / levels)
    return Share(*(min(max(1 - known + step, 0.0), 1.0) for step in (0, -margin, margin)))

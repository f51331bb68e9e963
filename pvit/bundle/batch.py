"""Judge the rows of a batch: their p-values, the level to flag at, and the share of unknown."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pvit.bundle.drift import has_drifted
from pvit.bundle.kernel import Space, Stacked
from pvit.bundle.lessons import Lessons, answer
from pvit.bundle.rows import MAX_KNOWN_ROWS, FeatureRows, Kept, spaced
from pvit.bundle.together import Points, ScanSettings, copy_cosine, score_together
from pvit.calibration import needed, p_values

# The share of unknown images is read from the p-values above each of these.
SHARE_LEVELS = (0.05, 0.25)
DRIFT_ROWS = 2_000
# The fewest calibration images that can replace the training rows: in all, and for each class.
MIN_REFERENCE, MIN_REFERENCE_A_CLASS = 30, 3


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

    @classmethod
    def join(cls, parts: Iterable["Judged"]) -> "Judged | None":
        """None for no parts. The rows grow in one buffer, since `cat` would hold them twice."""
        buffer, columns = bytearray(), []
        for part in parts:
            buffer += part.rows.numpy().tobytes()
            columns.append(part[1:])
        if not columns:
            return None
        labels, scores, taught = map(torch.cat, zip(*columns, strict=True))
        rows = torch.frombuffer(buffer, dtype=torch.float16).view(len(labels), -1)
        return cls(rows, labels, scores, taught)

    def sample(self, limit: int) -> Points:
        """Of the rows that no taught class has taken."""
        rest = (~self.taught).nonzero()[:, 0]
        picked = rest[spaced(len(rest), limit)]
        return Points(self.rows[picked].float(), self.labels[picked])


class Scored(NamedTuple):
    scores: Tensor
    p_values: Tensor
    drift: bool


class Scanner:
    """All of `scan` that comes after the networks."""

    def __init__(
        self,
        kept: Kept,
        lessons: Lessons | None = None,
        settings: ScanSettings | None = None,
        rate: float = 0.05,
    ) -> None:
        self.lessons, known, calibration = lessons, kept.known, kept.calibration
        self.settings = settings = settings or ScanSettings()
        self.space = Space.of(known.features, known.labels, settings.shrinkage)
        self.known = self.reference = Points(self.space(known.features).half(), known.labels)
        self.copies = copy_cosine(self.known.rows)
        self.wanted = 0
        """If the calibration rows are too few to judge a batch together: how many `calibrate`
        would need."""
        # Beside training rows from another source, all of a batch would look new.
        split = settings.split_calibration and not kept.same_source
        classes = len(known.labels.unique())
        least = 2 * max(MIN_REFERENCE, MIN_REFERENCE_A_CLASS * classes, needed(rate))
        if len(calibration) < (least if split else needed(rate)):
            self.wanted = least
        elif split:
            order = torch.randperm(len(calibration), generator=torch.Generator().manual_seed(0))
            half, calibration = map(
                calibration.take, order.tensor_split([min(len(order) // 2, MAX_KNOWN_ROWS)])
            )
            self.reference = Points(self.space(half.features).half(), half.labels)
            self.copies = max(self.copies, copy_cosine(self.reference.rows))
            self.settings = replace(
                settings, hinge=settings.split_hinge, evidence=settings.split_evidence
            )
        self.calibration = self.judge(calibration)

    def judge(self, rows: FeatureRows) -> Judged:
        assert rows.scores is not None
        scores, labels, confidence = answer(self.lessons, rows.features, rows.scores, rows.labels)
        return Judged(self.space(rows.features).half(), labels, scores.double(), confidence >= 0)

    def score(self, batch: Judged) -> Scored:
        """Images of a taught class keep their scores: they are known, yet unlike the training rows.

        So does a batch that has drifted, since all of it would look like a new kind.
        """
        known, old = self.reference, self.calibration
        scores, rest = torch.cat([old.scores, batch.scores]), ~torch.cat([old.taught, batch.taught])
        drift = has_drifted(self.known, old.sample(DRIFT_ROWS), batch.sample(DRIFT_ROWS))
        if rest.any() and not (drift or self.wanted):
            count = len(known.labels)
            picked = torch.cat([torch.arange(count), count + rest.nonzero()[:, 0]])
            rows = Stacked(torch.cat([known.rows, old.rows]), batch.rows, picked)
            labels = torch.cat([known.labels, old.labels, batch.labels])[picked]
            scores[rest] = score_together(
                rows, labels, count, scores[rest], self.copies, self.settings
            )
        calibration, scores = scores.tensor_split([len(self.calibration.scores)])
        return Scored(scores, p_values(calibration.sort().values, scores), drift)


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
    shares = [_share_above(level, p, calibration_images + 1) for level in SHARE_LEVELS]
    return Share(*map(max, zip(*shares, strict=True)))


def _share_above(level: float, p: Tensor, ranks: int) -> Share:
    expected, high = 1 - math.floor(level * ranks) / ranks, int((p > level).sum())
    known, smoothed = high / len(p) / expected, (high + 2) / (len(p) + 4)
    variance = smoothed * (1 - smoothed) / (len(p) + 4) / expected**2
    margin = 1.96 * math.sqrt(variance + known**2 * (1 - expected) / expected / ranks)
    return Share(*(min(max(1 - known + step, 0.0), 1.0) for step in (0, -margin, margin)))

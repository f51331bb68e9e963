"""Choose the known images that set the threshold, and measure its false alarms on the others."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pvit.bundle.format import FalseAlarms, Threshold
from pvit.calibration import check_rate, excess_p_value, is_flagged, needed
from pvit.errors import PvitError
from pvit.fitting.rows import Rows
from pvit.fitting.splits import TINY_CLASS

KNOWN_SPLITS = ("calibration", "test")
POOLED_SPLITS = ("train", "val", "calibration")
POOLED = (
    "There are few images, so all but `test` are fitted on, and all set the threshold: each with "
    "its score from a fit without it."
)
# Significance levels. A needless change only costs calibration images, so its level is higher.
CHANGE_LEVEL, REFUSAL_LEVEL = 0.05, 0.001


class Scored(NamedTuple):
    """One image of each group in a split. Images that the fit has seen a copy of are left out."""

    rows: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, which: np.ndarray) -> "Scored":
        return Scored(*(column[which] for column in self))


class Calibrated(NamedTuple):
    threshold: Threshold
    scores: np.ndarray
    """Of the images that set the threshold, ascending."""
    test: FalseAlarms
    by_class: dict[str, FalseAlarms]
    refusal: str | None
    """Why this threshold must not be deployed, if `test` shows so and cannot replace it."""

    def check(self) -> None:
        if self.refusal:
            raise PvitError(self.refusal)


def min_test_images(rate: float) -> int:
    """The fewest test images of which half can set a threshold at this rate."""
    return 2 * needed(rate)


def calibrate(rows: Rows, scores: Mapping[str, np.ndarray], rate: float, seed: int) -> Calibrated:
    """`calibration` sets the threshold, unless a separate `test` shows that it would not hold.

    Half of `test` then does. That decision treats all of `test` alike, so the halves stay
    exchangeable. A `test` that was cut from the training images can differ only by chance.
    `scores` holds the detector's score of each image of KNOWN_SPLITS, and after
    cross-fitting of POOLED_SPLITS, which then all count as `calibration`.
    """

    def scored(split: str) -> Scored:
        labels, counted, _ = rows.splits[split]
        return Scored(counted, scores[split][counted], labels[counted])

    calibration, test = map(scored, KNOWN_SPLITS)
    own_rows, is_pooled = calibration.rows.tolist(), "train" in scores
    if is_pooled:
        calibration = _pooled(*map(scored, POOLED_SPLITS))
    check_rate(rate, len(calibration.rows))
    flagged = is_flagged(calibration.scores, test.scores, rate)
    chance = _chance(calibration, test, flagged, rate) if rows.separate_test else 1.0
    finding = (
        f"A threshold from the training images flags {flagged.sum():,} of {len(flagged):,} test "
        f"images, more than a rate of {100 * rate:g}% explains: they look different, or a prior "
        "was trained on the training images."
    )
    enough, refusal = len(test.rows) >= min_test_images(rate), None
    if chance < CHANGE_LEVEL and enough:
        calibration, test = _halves(test, seed)
        reason = f"{finding} So half of `test` sets the threshold."
        threshold = Threshold(split="test", rows=calibration.rows.tolist(), reason=reason)
        flagged = is_flagged(calibration.scores, test.scores, rate)
    else:
        threshold = Threshold(
            split="calibration", rows=own_rows, reason=POOLED if is_pooled else None
        )
        if chance < REFUSAL_LEVEL:
            refusal = (
                f"{finding}\nGive at least {min_test_images(rate)} different test images, so "
                "that half of them can set the threshold."
            )
    present = np.unique(test.labels[test.labels >= 0])
    by_class = {
        rows.classes[label]: FalseAlarms.of(flagged[test.labels == label]) for label in present
    }
    return Calibrated(
        threshold, np.sort(calibration.scores), FalseAlarms.of(flagged), by_class, refusal
    )


def _pooled(train: Scored, *others: Scored) -> Scored:
    """A tiny class's training images are left out, as a split would leave them in `train`.

    A fit without one of them hardly knows its class, so they would take up all the false alarms.
    """
    sizes = np.bincount(np.concatenate([part.labels for part in (train, *others)]))
    parts = (train.take(sizes[train.labels] > TINY_CLASS), *others)
    return Scored(*map(np.concatenate, zip(*parts, strict=True)))


def _chance(calibration: Scored, test: Scored, flagged: np.ndarray, rate: float) -> float:
    """How likely this much evidence against the rate is, if both splits are alike.

    The count of alarms sees a change in the tail. Ranks see a shift of all scores sooner.
    """
    if flagged.sum() <= rate * len(flagged):
        return 1.0
    from scipy.stats import mannwhitneyu

    tail = excess_p_value(int(flagged.sum()), len(flagged), rate, len(calibration.rows))
    return min(tail, mannwhitneyu(calibration.scores, test.scores, alternative="greater").pvalue)


def _halves(test: Scored, seed: int) -> tuple[Scored, Scored]:
    """Two random halves with the same mix of classes."""
    order = np.random.default_rng(seed).permutation(len(test.rows))
    order = order[np.argsort(test.labels[order], kind="stable")]
    return test.take(np.sort(order[::2])), test.take(np.sort(order[1::2]))

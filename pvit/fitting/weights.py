"""Weigh the scores of a sum by how well they do in a rehearsal."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pvit.fitting.rehearsal import FoldScores, Rehearsed
from pvit.terms import Expected

# What each network starts with, and keeps where nothing can be rehearsed.
FIXED_SUM = {"kernel-ridge": 1.0, "rmds-shrunk": 0.5, "vim": 0.25, "nnguide": 0.25}
# Few classes are held out, so the weights may move only a little: each of this many steps gives one
# detector a quarter of the starting sum's weight, and must lower the error by this share.
STEPS, STEP_SIZE, MIN_GAIN = 4, 0.25, 0.01
FAR_WEIGHT = 0.25

Weights = dict[tuple[str, str], float]
"""By network and detector."""
Scores = Mapping[str, Rehearsed]
"""By network."""


def fixed_weights(networks: Mapping[str, float]) -> Weights:
    """The fixed sum on each network, times that network's weight."""
    return {
        (n, d): scale * weight for n, scale in networks.items() for d, weight in FIXED_SUM.items()
    }


def summed(scores: Scores, weights: Weights) -> list[FoldScores]:
    """For each fold, the sum of those terms that were rehearsed."""
    terms = [(w, scores[n][d]) for (n, d), w in weights.items() if d in scores.get(n, ())]
    folds = []
    for own in zip(*(each for _, each in terms), strict=True):
        # A prior that an earlier release saved has no far images.
        far = min(len(each.far) for each in own)
        table = np.array([np.concatenate([known, unknown, f[:far]]) for known, unknown, f in own])
        total = np.array([weight for weight, _ in terms]) @ table
        folds.append(FoldScores(*np.split(total, np.cumsum([*map(len, own[0][:2])]))))
    return folds


def error(scores: Scores, weights: Weights) -> float:
    """The mean of `√p` over the unknown images, with `p` the share of known ones that score lower.

    The mean of `p` is 1 − AUROC. The root stresses the low false-alarm rates that users ask for,
    and is far steadier on a few images than FPR95.
    """
    errors = [
        np.sqrt(_shares_below(known, unknown)).mean()
        + FAR_WEIGHT * np.sqrt(_shares_below(known, far)).sum() / max(len(far), 1)
        for known, unknown, far in summed(scores, weights)
    ]
    return float(np.mean(errors)) if errors else np.inf


def refine(scores: Scores, weights: Weights) -> Weights:
    """Greedily add weight to one detector, or drop a whole network, while that clearly helps."""
    size = STEP_SIZE * sum(weights.values())

    def moves() -> Iterator[Weights]:
        for network, own in scores.items():
            if rest := {key: weight for key, weight in weights.items() if key[0] != network}:
                yield rest
            for key in ((network, detector) for detector in own):
                yield weights | {key: weights.get(key, 0) + size}

    for _ in range(STEPS):
        best = min(moves(), key=lambda move: error(scores, move), default=weights)
        if not error(scores, best) < (1 - MIN_GAIN) * error(scores, weights):
            break
        weights = best
    return weights


def expect(folds: Sequence[FoldScores], labels: Sequence[np.ndarray]) -> Expected:
    """The share of each held-out class that is caught. `labels` are of each fold's unknown rows."""
    rates = np.array(Expected.RATES)
    caught = []
    for (known, unknown, _), own in zip(folds, labels, strict=True):
        # The chance of a conformal p-value within the rate, with ties in rank broken at random.
        below = np.searchsorted(np.sort(known), unknown, side="right")
        chances = (rates * (len(known) + 1) - below[:, None]).clip(0, 1)
        caught += [chances[own == label].mean(axis=0) for label in np.unique(own)]
    low, high = np.quantile(caught, [0.1, 0.9], axis=0).round(4).tolist()
    mean = np.mean(caught, axis=0).round(4).tolist()
    return Expected(classes=len(caught), mean=mean, low=low, high=high)


def _shares_below(known: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return (np.searchsorted(np.sort(known), scores, side="right") + 0.5) / (len(known) + 1)

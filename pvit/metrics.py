"""How well confidences separate known from unknown images. Every figure is in percent.

`known` and `unknown` are one-dimensional arrays of scores, higher meaning more in-distribution.
Only their order matters.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pvit.errors import PvitError

PANEL = 50  # Resamples handled at a time.
KEPT_DRAW_BYTES = 2**28


def auroc(known: ArrayLike, unknown: ArrayLike) -> float:
    """The chance that a known image outscores an unknown one, a tie counting half."""
    return 100 * float(_share_beaten(*_sorted_sides(known, unknown)).mean())


def fpr95(known: ArrayLike, unknown: ArrayLike) -> float:
    """The share of unknown accepted at the highest threshold that keeps 95% of known or more."""
    known, unknown = _sorted_sides(known, unknown)
    return 100 * float(np.mean(unknown >= known[-_most_of(len(known))]))


def id_rejected95(known: ArrayLike, unknown: ArrayLike) -> float:
    """The share of known rejected when 95% of unknown is caught: what OpenOOD calls FPR95."""
    return fpr95(-_scores(unknown, "unknown"), -_scores(known, "known"))


def aupr_in(known: ArrayLike, unknown: ArrayLike) -> float:
    """Average precision with the known images as positives."""
    false, true = _accepted(*_sorted_sides(known, unknown))
    return 100 * float(np.diff(true, prepend=0) @ (true / (true + false)) / true[-1])


def aupr_out(known: ArrayLike, unknown: ArrayLike) -> float:
    """Average precision with the unknown images as positives."""
    return aupr_in(-_scores(unknown, "unknown"), -_scores(known, "known"))


def roc_curve(known: ArrayLike, unknown: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The shares of unknown and of known accepted at each distinct score, from 0 to 100."""
    false, true = _accepted(*_sorted_sides(known, unknown))
    return 100 * np.append(0, false / false[-1]), 100 * np.append(0, true / true[-1])


def oscr(known: ArrayLike, correct: ArrayLike, unknown: ArrayLike) -> float:
    """The area under the share of known accepted and rightly classified, against unknown accepted.

    `correct` says for each known image whether its class was right (Dhamija et al., 2018).
    """
    known, correct = _scores(known, "known"), _array(correct)
    if correct.shape != known.shape or not np.isin(correct, (0, 1)).all():
        raise PvitError(f"`correct` must be true or false for each of {len(known)} known scores.")
    return 100 * float(
        np.mean(correct * _share_beaten(known, np.sort(_scores(unknown, "unknown"))))
    )


def evaluate(known: ArrayLike, unknown: ArrayLike) -> dict[str, float]:
    """The five metrics, by name."""
    known, unknown = _sorted_sides(known, unknown)
    metrics = (auroc, fpr95, id_rejected95, aupr_in, aupr_out)
    return {metric.__name__: metric(known, unknown) for metric in metrics}


def bootstrap(
    known: ArrayLike, unknown_sets: Sequence[ArrayLike], resamples: int = 1000, seed: int = 0
) -> np.ndarray:
    """AUROC and FPR95 of resampled images, with shape (resamples, len(unknown_sets), 2).

    The known rows are resampled once for all sets. The draws depend only on the seed, the sizes
    and each set's position, so the results of two detectors on the same images are paired.
    A resample is a count for each row, so the scores are sorted just once.
    """
    if resamples < 1:
        raise PvitError(f"A bootstrap needs at least 1 resample, not {resamples}.")
    sides = [_scores(known, "known"), *(_scores(each, "unknown") for each in unknown_sets)]
    orders = [np.argsort(side) for side in sides]
    known, *unknowns = (side[order] for side, order in zip(sides, orders, strict=True))
    bounds = [(known.searchsorted(each), known.searchsorted(each, "right")) for each in unknowns]
    size = len(known)

    panels = []
    for draws in _draws(tuple(map(len, sides)), -(-resamples // PANEL), seed):
        counts = [each.take(order, 0) for each, order in zip(draws, orders, strict=True)]
        below = np.zeros((size + 1, PANEL), np.int32)  # Known draws before each sorted position.
        np.cumsum(counts[0], axis=0, dtype=np.int32, out=below[1:])
        thresholds = known[(below[1:] <= size - _most_of(size)).sum(0)]
        panel = np.empty((PANEL, len(unknowns), 2))
        for index, (unknown, (left, right)) in enumerate(zip(unknowns, bounds, strict=True)):
            weights = counts[index + 1]
            doubled = below.take(left, 0) + below.take(right, 0)
            lost = np.einsum("ij,ij->j", weights, doubled, dtype=np.float64) / 2
            starts = unknown.searchsorted(thresholds)
            panel[:, index, 0] = 100 * (1 - lost / (size * len(unknown)))
            panel[:, index, 1] = 100 * _tail_sums(weights, starts) / len(unknown)
        panels.append(panel)
    return np.concatenate(panels)[:resamples]


def interval(samples: ArrayLike, axis: int = 0) -> tuple[Any, Any]:
    """The 2.5th and 97.5th percentiles along `axis`."""
    low, high = np.percentile(_array(samples), [2.5, 97.5], axis=axis)
    return low, high


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor, perhaps on a GPU or in a type that NumPy lacks.
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, dtype=np.float64)


def _scores(values: ArrayLike, side: str) -> np.ndarray:
    scores = _array(values)
    if scores.ndim != 1:
        raise PvitError(f"The {side} scores have shape {scores.shape}; give one score an image.")
    if not len(scores):
        raise PvitError(f"There are no {side} scores.")
    if bad := np.count_nonzero(~np.isfinite(scores)):
        raise PvitError(f"{bad} of the {len(scores)} {side} scores are NaN or infinite.")
    return scores


def _sorted_sides(known: ArrayLike, unknown: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    return np.sort(_scores(known, "known")), np.sort(_scores(unknown, "unknown"))


def _most_of(count: int) -> int:
    """The least number that is 95% of `count` or more."""
    return (95 * count + 99) // 100


def _share_beaten(known: np.ndarray, sorted_unknown: np.ndarray) -> np.ndarray:
    doubled = sorted_unknown.searchsorted(known) + sorted_unknown.searchsorted(known, "right")
    return doubled / (2 * len(sorted_unknown))


def _accepted(known: np.ndarray, unknown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many unknown and known of two sorted sides reach each distinct score, highest first."""
    levels = np.union1d(known, unknown)
    false, true = (len(side) - side.searchsorted(levels)[::-1] for side in (unknown, known))
    return false, true


def _tail_sums(weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`weights[starts[j]:, j].sum()` for each column j."""
    low, high = starts.min(), starts.max()
    disputed = weights[low:high] * (np.arange(low, high)[:, None] >= starts)
    return disputed.sum(0, dtype=np.int64) + weights[high:].sum(0, dtype=np.int32)


def _draws(sizes: tuple[int, ...], panels: int, seed: int) -> Iterable[list[np.ndarray]]:
    """Panel by panel, how often each row of each side is drawn: (size, PANEL) a side."""
    fits = sum(sizes) * panels * PANEL <= KEPT_DRAW_BYTES
    return (_kept_draws if fits else _new_draws)(sizes, panels, seed)


@lru_cache(maxsize=1)
def _kept_draws(sizes: tuple[int, ...], panels: int, seed: int) -> Iterable[list[np.ndarray]]:
    return list(_new_draws(sizes, panels, seed))


def _new_draws(sizes: tuple[int, ...], panels: int, seed: int) -> Iterator[list[np.ndarray]]:
    generators = [np.random.default_rng([seed, position]) for position in range(len(sizes))]
    for _ in range(panels):
        yield [_counts(random, size) for random, size in zip(generators, sizes, strict=True)]


def _counts(random: np.random.Generator, size: int) -> np.ndarray:
    # A byte is enough: the chance that one row is drawn 256 times is below 1 / 256!.
    counts = np.empty((PANEL, size), np.uint8)
    for resample in counts:
        resample[:] = np.bincount(random.integers(size, size=size), minlength=size)
    return np.ascontiguousarray(counts.T)

"""The conformal threshold: an image is unknown when its p-value is at most the false-alarm rate.

torch and SciPy are imported where they are used, so that a rate can be checked without them.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from pvit.errors import PvitError

if TYPE_CHECKING:
    from torch import Tensor


def needed(rate: float) -> int:
    """The fewest calibration scores `n` whose least p-value, `1 / (n + 1)`, is at most `rate`."""
    if not 0 < rate < 1:
        raise PvitError(f"The false-alarm rate must lie between 0 and 1, such as 0.05, not {rate}.")
    count = max(math.floor(1 / rate) - 1, 1)
    return count if 1 / (count + 1) <= rate else count + 1


def check_rate(rate: float, n: int) -> None:
    """Raise unless `n` calibration scores can flag anything at this rate."""
    if n < (least := needed(rate)):
        raise PvitError(
            f"A false-alarm rate of {100 * rate:g}% needs at least {least} calibration images, "
            f"and there are {n}. Use more images or a higher rate."
        )


def p_values(sorted_calibration: "Tensor", scores: "Tensor") -> "Tensor":
    """`(1 + #{calibration ≤ score}) / (n + 1)`, in float64 where the device has it.

    `sorted_calibration` (n,) is ascending. A score that is NaN or infinite gets the least p-value.
    """
    import torch

    dtype = torch.float32 if scores.device.type == "mps" else torch.float64
    calibration, scores = sorted_calibration.to(scores.device, dtype), scores.to(dtype)
    if torch.compiler.is_compiling():  # ONNX has no binary search.
        below = (calibration <= scores[..., None]).sum(-1)
    else:
        below = torch.searchsorted(calibration.contiguous(), scores.contiguous(), right=True)
    ranks = (1 + below * (scores.abs() < torch.inf)).to(dtype)
    # A tensor as divisor: a GPU multiplies by a number's reciprocal, and can miss p = rate.
    return ranks / torch.full_like(ranks, len(calibration) + 1)


def is_flagged(calibration: np.ndarray, scores: np.ndarray, rate: float) -> np.ndarray:
    """Whether each finite score's p-value is at most `rate`. It needs no torch."""
    return scores < np.sort(calibration)[threshold_rank(rate, len(calibration)) - 1]


def threshold_rank(rate: float, n: int) -> int:
    """`⌊rate · (n + 1)⌋`, rounded as a p-value is."""
    check_rate(rate, n)
    return int(np.count_nonzero(np.arange(1, n + 1) / (n + 1) <= rate))


def rate_interval(alarms: int, total: int) -> tuple[float, float]:
    """The 95% Clopper-Pearson interval of `alarms / total`, as shares from 0 to 1."""
    from scipy.special import betaincinv

    _check_counts(alarms, total)
    low = betaincinv(alarms, total - alarms + 1, 0.025) if alarms else 0.0
    high = betaincinv(alarms + 1, total - alarms, 0.975) if alarms < total else 1.0
    return float(low), float(high)


def excess_p_value(unknown: int, total: int, rate: float, n_calibration: int) -> float:
    """The chance of at least `unknown` alarms among `total` images, if all of them are known.

    The threshold is the k-th lowest of n calibration scores, with `k = ⌊rate · (n + 1)⌋`. So the
    true false-alarm rate is Beta(k, n + 1 − k), and the number of alarms is beta-binomial.
    """
    from scipy.special import betaln

    _check_counts(unknown, total)
    k, levels = threshold_rank(rate, n_calibration), n_calibration + 1
    if not unknown:
        return 1.0
    alarms = np.arange(unknown, total + 1)
    log_ways = -math.log(total + 1) - betaln(alarms + 1, total - alarms + 1)
    log_chances = log_ways + betaln(alarms + k, total - alarms + levels - k) - betaln(k, levels - k)
    return min(float(np.exp(log_chances).sum()), 1.0)


def _check_counts(alarms: int, total: int) -> None:
    if not 0 <= alarms <= total:
        raise PvitError(f"There can't be {alarms} alarms among {total} images.")

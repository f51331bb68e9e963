"""Detectors that relate a feature to the head's weight vectors and to the training mean."""

import torch
from torch import Tensor

from pvit.detectors.base import Detector
from pvit.detectors.numerics import TINY, length, to_float64
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Mean
from pvit.outputs import Outputs


class HeadGeometry(Detector):
    needs_fit = True
    needs_classes = True
    statistics = (Mean,)
    fitted = ("weight", "mean")

    weight: Tensor
    mean: Tensor

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        return {"weight": self.head_of(reference).weight, "mean": reference[Mean].mean}


class BoundaryDistance(HeadGeometry):
    """The mean over `k ≠ c` of `(l_c − l_k) / ‖w_c − w_k‖`, over `‖z − m‖` (arXiv 2312.11536).

    The gaps between weight vectors are computed for each block, since a table of them all would
    take gigabytes at 21,000 classes.
    """

    name = "fdbd"

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        state = super().learn(reference)
        # Only differences matter, and centred weights lose less to rounding.
        return state | {"weight": state["weight"] - state["weight"].mean(0)}

    def score_rows(self, rows: Outputs) -> Tensor:
        top, winner = rows.logits.max(1)
        squares = self.weight.square().sum(1)
        sums = squares[winner][:, None] + squares
        gaps = sums - 2 * self.weight[winner] @ self.weight.T
        # A class has no boundary with itself, nor with one of the same weights.
        gaps = torch.where(gaps > 1e-5 * sums, gaps, torch.inf)
        boundaries = max(len(self.weight) - 1, 1)
        distances = ((top[:, None] - rows.logits) / gaps.sqrt()).sum(1) / boundaries
        return to_float64(distances) / to_float64(length(rows.features - self.mean)).clamp_min(TINY)


class CollapseProximity(HeadGeometry):
    """`w_c · (z − m) / ‖z − m‖ + α‖z‖₁` (Liu and Qin, arXiv 2311.01479)."""

    name = "nci"

    def __init__(self, alpha: float = 1e-4) -> None:
        super().__init__()
        self.require(alpha >= 0, "alpha must not be negative")
        self.alpha = alpha

    def score_rows(self, rows: Outputs) -> Tensor:
        centred, weight = rows.features - self.mean, self.weight[rows.logits.argmax(1)]
        along = (weight * centred).sum(1) / length(centred).clamp_min(TINY)
        return to_float64(along) + self.alpha * to_float64(rows.features.abs().sum(1))

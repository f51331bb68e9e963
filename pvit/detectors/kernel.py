"""Kernel ridge regression of the classes. Its output is low far from them, and between them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.numerics import TINY, gram, kernel, to_float64, unit
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Landmarks
from pvit.outputs import Outputs

MIN_CLASS_ROWS = 10


class KernelRidge(Detector):
    """`max_k [κ(u, U) (κ(U, U) + ridge · I)⁻¹ Y]_k`, with `κ(a, b) = exp(gamma · (a·b − 1))`.

    `U` are at most 4,096 training rows, and `Y` their one-hot classes. `u` is `z` centred and of
    unit length, then whitened by the covariance within the classes plus its mean variance, and
    then of unit length again.
    """

    name = "kernel-ridge"
    needs_fit = True
    needs_classes = True
    statistics = (Landmarks,)
    fitted = ("centre", "whitener", "landmarks", "coefficients")

    centre: Tensor
    whitener: Tensor
    landmarks: Tensor
    coefficients: Tensor

    def __init__(self, gamma: float = 3.0, ridge: float = 0.1) -> None:
        super().__init__()
        self.require(gamma > 0, "gamma must be above 0")
        self.require(ridge >= 0.01, "ridge must be at least 0.01")
        self.gamma, self.ridge = gamma, ridge

    @staticmethod
    def max_classes() -> int:
        return Landmarks.ROWS // MIN_CLASS_ROWS

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        sample = reference[Landmarks]
        if sample.unlabelled:
            raise Unsuitable(f"{self.name} needs a label for every training row.")
        if sample.share < MIN_CLASS_ROWS:
            raise Unsuitable(f"{self.name} suits at most {self.max_classes()} classes.")
        centre, labels = sample.features.mean(0), sample.labels.unique(return_inverse=True)[1]
        rows, targets = unit(sample.features - centre), F.one_hot(labels).float()
        means = targets.T @ rows / targets.sum(0)[:, None]
        variances, directions = torch.linalg.eigh(gram(rows - means[labels]).double())
        variances = variances.clamp_min(0)
        added = max(float(variances.mean()), TINY)
        whitener = (directions / (1 + variances / added).sqrt()).float()
        landmarks = unit(rows @ whitener)
        among = kernel(gram(landmarks.T), self.gamma)
        among.diagonal().add_(self.ridge)
        coefficients = torch.cholesky_solve(targets, torch.linalg.cholesky(among))
        state = (centre, whitener, landmarks, coefficients)
        return dict(zip(self.fitted, state, strict=True))

    def score_rows(self, rows: Outputs) -> Tensor:
        queries = unit((rows.features - self.centre) @ self.whitener)
        likeness = kernel(queries @ self.landmarks.T, self.gamma)
        return to_float64((likeness @ self.coefficients).amax(1))

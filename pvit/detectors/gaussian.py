"""Distances under Gaussians fitted to the features.

Each covariance becomes a whitening matrix once, so the distances to all K class means are two
matrix products, in float64.
"""

from typing import ClassVar

import torch
from torch import Tensor

from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.numerics import to_float64, unit
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Moments, UnitMoments
from pvit.outputs import Outputs

SHRINKAGE = 0.3


def variance_floor(covariance: Tensor, freedom: int, noise: float) -> float:
    """The least variance that any direction is given.

    It is 1e-4 of the mean variance, and never below `noise`, so that rounding is not amplified.
    With fewer degrees of freedom than twice the width, the smallest eigenvalues are far too small
    or zero, and the share rises towards 0.1.
    """
    width = len(covariance)
    share = max(1e-4, 0.1 * (1 - freedom / (2 * width)))
    return max(share * float(covariance.trace()) / width, noise)


def whitening(covariance: Tensor, floor: float) -> Tensor:
    """`A` (D, D) such that `‖xA‖² = xᵀΣ⁻¹x`, with Σ's eigenvalues raised to `floor`."""
    variances, directions = torch.linalg.eigh(covariance)
    return (directions / variances.clamp_min(floor).sqrt()).float()


class Gaussian(Detector):
    """The choice between raw and unit-length features, and their centring."""

    needs_fit = True
    statistics: ClassVar[tuple[type[Moments]]] = (Moments,)

    centre: Tensor

    def centred(self, features: Tensor) -> Tensor:
        features, centre = to_float64(features), to_float64(self.centre)
        return (unit(features) if UnitMoments in self.statistics else features) - centre


class Mahalanobis(Gaussian):
    """`−min_k d_k`, with `d_k = (z − μ_k)ᵀ Σ⁻¹ (z − μ_k)` (Lee et al., arXiv 1807.03888).

    `μ_k` are the class means, and Σ is the covariance about them, pooled over the classes.
    """

    name = "mahalanobis"
    fitted: ClassVar[tuple[str, ...]] = ("centre", "whitener", "means")

    whitener: Tensor
    means: Tensor  # (K, D), centred and whitened

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        moments = reference[self.statistics[0]]
        if moments.unlabelled:
            raise Unsuitable(f"{self.name} needs a label for every training row.")
        centre = moments.mean.float()
        whitener = self.whiten(moments.pooled, moments)
        means = (moments.class_means - centre) @ whitener.double()
        return {"centre": centre, "whitener": whitener, "means": means}

    @staticmethod
    def whiten(covariance: Tensor, moments: Moments) -> Tensor:
        freedom = moments.rows - len(moments.class_means)
        return whitening(covariance, variance_floor(moments.pooled, freedom, moments.noise))

    def score_rows(self, rows: Outputs) -> Tensor:
        whitened = self.centred(rows.features) @ to_float64(self.whitener)
        means = to_float64(self.means)
        closeness = (whitened @ means.T - 0.5 * means.square().sum(1)).amax(1)
        return 2 * closeness - whitened.square().sum(1)


class UnitMahalanobis(Mahalanobis):
    """`mahalanobis` on unit-length features (Müller and Hein, Mahalanobis++)."""

    name = "mahalanobis++"
    statistics = (UnitMoments,)


class RelativeMahalanobis(Mahalanobis):
    """`−min_k (d_k − d_0)`, `d_0` under one Gaussian of all rows (Ren et al., arXiv 2106.09022)."""

    name = "rmds"
    needs_classes = True
    fitted = (*Mahalanobis.fitted, "background")

    background: Tensor

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        moments = reference[self.statistics[0]]
        # Under one floor for both, a direction in which no row varies cancels.
        background = self.whiten(moments.total, moments)
        return super().learn(reference) | {"background": background}

    def score_rows(self, rows: Outputs) -> Tensor:
        overall = (self.centred(rows.features) @ to_float64(self.background)).square().sum(1)
        return overall + super().score_rows(rows)


class UnitRelativeMahalanobis(RelativeMahalanobis):
    """`rmds` on unit-length features."""

    name = "rmds++"
    statistics = (UnitMoments,)


class ShrunkMahalanobis(Mahalanobis):
    """`mahalanobis` with 0.3 of the mean variance added to every direction.

    The plain form magnifies the directions of least variance, which with few rows are noise.
    """

    name = "mahalanobis-shrunk"

    @staticmethod
    def whiten(covariance: Tensor, moments: Moments) -> Tensor:
        variances, directions = torch.linalg.eigh(covariance)
        added = max(SHRINKAGE * float(variances.mean()), moments.noise)
        return (directions / (variances.clamp_min(0) + added).sqrt()).float()


class ShrunkRelativeMahalanobis(ShrunkMahalanobis, RelativeMahalanobis):
    """`rmds` with both covariances shrunk as in `mahalanobis-shrunk`."""

    name = "rmds-shrunk"


class SingleGaussian(Gaussian):
    """`−(u − μ)ᵀ Σ⁻¹ (u − μ)`, one Gaussian of `u = z / ‖z‖` (Sehwag et al., SSD).

    SSD standardises each coordinate of `u` first, which leaves this distance as it is.
    """

    name = "ssd"
    statistics = (UnitMoments,)
    fitted = ("centre", "whitener")

    whitener: Tensor

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        moments = reference[UnitMoments]
        floor = variance_floor(moments.total, moments.rows - 1, moments.noise)
        return {"centre": moments.mean, "whitener": whitening(moments.total, floor)}

    def score_rows(self, rows: Outputs) -> Tensor:
        return -(self.centred(rows.features) @ to_float64(self.whitener)).square().sum(1)

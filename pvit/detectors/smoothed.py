"""Steadier forms of the distance detectors, for the few rows a class that most users have."""

import torch
from torch import Tensor

from pvit.detectors.gaussian import Mahalanobis, RelativeMahalanobis
from pvit.detectors.neighbours import NearestNeighbour
from pvit.detectors.statistics import Moments

SHRINKAGE = 0.3


class ShrunkMahalanobis(Mahalanobis):
    """`mahalanobis` with 0.3 of the mean variance added to every direction.

    The directions of least variance, which the plain form magnifies most, are mostly noise.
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


class MeanNeighbour(NearestNeighbour):
    """The mean cosine to the k nearest training features, k being 10."""

    name = "knn-mean"

    def __init__(self, k: int = 10) -> None:
        super().__init__(k)

    def confidence(self, largest: Tensor, logits: Tensor) -> Tensor:
        return largest.mean(1)

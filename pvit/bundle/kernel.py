"""Kernel ridge regression on the networks' joined features, in time linear in the rows."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pvit.detectors.numerics import unit

BLOCK_ROWS = 4096
# Keeps the landmarks' kernel matrix invertible where two of them are equal.
JITTER = 1e-3
# The distance from a normal distribution's median to its quartile, in deviations.
QUARTILE = 0.6745


class Space(nn.Module):
    """Each network's features, centred and of unit length, joined into one row of unit length.

    The dot product of two rows is then the mean of the networks' cosines.
    """

    centre: Tensor

    def __init__(self, widths: Mapping[str, int], centre: Tensor) -> None:
        super().__init__()
        self.widths = dict(widths)
        self.register_buffer("centre", centre)

    @classmethod
    def of(cls, known: Mapping[str, Tensor]) -> Self:
        widths = {name: own.shape[1] for name, own in known.items()}
        return cls(widths, torch.cat([own.mean(dim=0) for own in known.values()]))

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        centres = self.centre.split(list(self.widths.values()))
        parts = [unit(features[name] - own) for name, own in zip(self.widths, centres, strict=True)]
        return torch.cat(parts, dim=1) * len(parts) ** -0.5

    def width(self, networks: Sequence[str]) -> int:
        return sum(self.widths[name] for name in networks)


def kernel(rows: Tensor, landmarks: Tensor, sharpness: float) -> Tensor:
    """`exp(sharpness · (cos − 1))`, (N, M), of rows of unit length."""
    return ((rows @ landmarks.T - 1) * sharpness).exp()


class Ridge:
    """Minimises `Σ weight · (f(row) − target)² + penalty · ‖f‖²` over sums of landmarks' kernels.

    It holds one basis `B` (N, M), with which the fitted values are `B Bᵀ (weight · target)`.
    """

    def __init__(
        self, rows: Tensor, landmarks: Tensor, weights: Tensor, sharpness: float, penalty: float
    ) -> None:
        """`rows` (N, D) may have any length and float type. `landmarks` are positions in them."""
        self.landmarks, self.weights = unit(rows[landmarks].float()), weights
        identity = torch.eye(len(landmarks))
        among = kernel(self.landmarks, self.landmarks, sharpness)
        whiten = _inverse_root(among + JITTER * identity)
        self.basis, gram = torch.empty(len(rows), len(landmarks)), penalty * identity
        blocks = self.basis.split(BLOCK_ROWS)
        for block, own, weight in zip(
            blocks, rows.split(BLOCK_ROWS), weights.split(BLOCK_ROWS), strict=True
        ):
            torch.mm(kernel(unit(own.float()), self.landmarks, sharpness), whiten, out=block)
            gram.addmm_(block.T * weight, block)
        solve = _inverse_root(gram)
        for block in blocks:
            block.copy_(block @ solve)
        self._steps = whiten, solve
        self.leverage = weights * torch.linalg.vector_norm(self.basis, dim=1).square()

    def left_out(self, targets: Tensor) -> Tensor:
        """Each row's prediction by a fit without it. Targets are (N,) or (N, T)."""
        columns, leverage = targets.reshape(len(targets), -1), self.leverage[:, None]
        fitted = self.basis @ self._project(columns)
        return ((fitted - leverage * columns) / (1 - leverage)).reshape(targets.shape)

    def coefficients(self, targets: Tensor) -> Tensor:
        """(M, T), so that `kernel(rows, landmarks) @ coefficients` predicts targets (N, T)."""
        whiten, solve = self._steps
        return whiten @ (solve @ self._project(targets))

    def _project(self, targets: Tensor) -> Tensor:
        return self.basis.T @ (self.weights[:, None] * targets)


def _inverse_root(matrix: Tensor) -> Tensor:
    """`R` with `R Rᵀ = matrix⁻¹`."""
    upper = torch.linalg.cholesky(matrix.double(), upper=True).float()
    return torch.linalg.solve_triangular(upper, torch.eye(len(matrix)), upper=True)


def centre_and_spread(values: Tensor) -> tuple[float, float]:
    """The median, and a deviation from the upper quartile, which low outliers do not move."""
    median, quartile = values.double().quantile(torch.tensor([0.5, 0.75]).double()).tolist()
    return median, (quartile - median) / QUARTILE or float(values.double().std(correction=0)) or 1.0

"""Kernel ridge regression on the networks' joined features, in time linear in the rows."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from pvit.combination import under
from pvit.detectors.numerics import TINY, gram, kernel, unit
from pvit.detectors.projection import PROJECTED_WIDTH, Projection

BLOCK_ROWS = 2048
# Added to the variances within classes, relative to their mean, before whitening.
SHRINKAGE = 0.5
# Keeps the landmarks' kernel matrix invertible where two of them are equal.
JITTER = 1e-3
# The distance from a normal distribution's median to its quartile, in deviations.
QUARTILE = 0.6745


class Metric(nn.Module):
    """One network's features (N, D) as rows of unit length: centred, and whitened if it can."""

    sources: Tensor | None
    signs: Tensor | None
    centre: Tensor
    whitening: Tensor | None

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("sources", "signs", "centre", "whitening"):
            self.register_buffer(name, state.get(name))

    @classmethod
    def of(cls, features: Tensor, labels: Tensor | None, shrinkage: float) -> Self:
        """With labels, it plays down the directions in which the images of one class vary."""
        state = {}
        if features.shape[1] > PROJECTED_WIDTH:
            projection = Projection.seeded(features.shape[1], features.device)
            state, features = projection._asdict(), projection(features)
        state["centre"] = features.mean(dim=0)
        if labels is not None:
            rows = unit(features - state["centre"])
            scatter = gram(rows - class_means(rows, labels)[labels])
            scatter /= scatter.diagonal().mean().clamp_min(TINY)
            state["whitening"] = _inverse_root(scatter + shrinkage * torch.eye(len(scatter)))
        return cls(state)

    def forward(self, features: Tensor) -> Tensor:
        if self.sources is not None and self.signs is not None:
            features = Projection(self.sources, self.signs)(features)
        rows = features - self.centre
        return unit(rows if self.whitening is None else rows @ self.whitening)


class Space(nn.Module):
    """Joins the networks' rows, so that a dot product is the mean of their cosines."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        super().__init__()
        self.metrics, self.members = dict(metrics), nn.ModuleList(metrics.values())

    @classmethod
    def of(
        cls, known: Mapping[str, Tensor], labels: Tensor | None = None, shrinkage: float = SHRINKAGE
    ) -> Self:
        return cls({name: Metric.of(own, labels, shrinkage) for name, own in known.items()})

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        parts = [metric(features[name]) for name, metric in self.metrics.items()]
        return torch.cat(parts, dim=1) * len(parts) ** -0.5

    def state(self) -> dict[str, Tensor]:
        return dict(self.members.state_dict())

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], networks: Iterable[str]) -> Self:
        return cls({name: Metric(under(state, f"{n}.")) for n, name in enumerate(networks)})


def class_means(rows: Tensor, labels: Tensor, classes: int = 0) -> Tensor:
    """(C, D). A class with no rows gets zeros."""
    counts = labels.bincount(minlength=classes)
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows)
    return sums / counts.clamp_min(1)[:, None]


class Stacked:
    """Picked rows of two tensors, one after the other. It reads them in place, to save memory."""

    def __init__(self, first: Tensor, second: Tensor, picked: Tensor) -> None:
        self.first, self.second, self.picked = first, second, picked

    def __len__(self) -> int:
        return len(self.picked)

    def __getitem__(self, positions: Tensor) -> Tensor:
        """In float32."""
        rows = self.picked[positions]
        early, found = rows < len(self.first), torch.empty(len(rows), self.first.shape[1])
        found[early] = self.first[rows[early]].float()
        found[~early] = self.second[rows[~early] - len(self.first)].float()
        return found

    def take(self, positions: Tensor) -> "Stacked":
        return Stacked(self.first, self.second, self.picked[positions])


def blocks(start: int, end: int) -> tuple[Tensor, ...]:
    return torch.arange(start, end).split(BLOCK_ROWS)


class Ridge:
    """Minimises `Σ weight · (f(row) − target)² + penalty · ‖f‖²` over sums of landmarks' kernels.

    It holds one basis `B` (N, M), with which the fitted values are `B Bᵀ (weight · target)`.
    """

    def __init__(
        self,
        rows: Tensor | Stacked,
        landmarks: Tensor,
        weights: Tensor,
        sharpness: float,
        penalty: float,
    ) -> None:
        """`rows` (N, D) have unit length. `landmarks` are positions in them."""
        self.landmarks, self.weights = rows[landmarks], weights
        identity = torch.eye(len(landmarks))
        among = kernel(self.landmarks @ self.landmarks.T, sharpness)
        whiten = _inverse_root(among + JITTER * identity)
        self.basis, normal = torch.empty(len(rows), len(landmarks)), penalty * identity
        for own in blocks(0, len(rows)):
            self.basis[own] = block = kernel(rows[own] @ self.landmarks.T, sharpness) @ whiten
            normal.addmm_(block.T * weights[own], block)
        solve = _inverse_root(normal)
        for block in self.basis.split(BLOCK_ROWS):
            block.copy_(block @ solve)
        self._steps = whiten, solve
        self.leverage = weights * torch.linalg.vector_norm(self.basis, dim=1).square()

    def left_out(self, targets: Tensor) -> Tensor:
        """Each row's prediction by a fit without it. Targets are (N,) or (N, T)."""
        columns, leverage = targets.reshape(len(targets), -1), self.leverage[:, None]
        fitted = self.basis @ self._project(columns)
        return ((fitted - leverage * columns) / (1 - leverage)).reshape(targets.shape)

    def coefficients(self, targets: Tensor) -> Tensor:
        """(M, T), so that the landmarks' kernels times these predict targets (N, T)."""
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

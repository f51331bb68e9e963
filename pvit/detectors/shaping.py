"""The energy of logits recomputed from reshaped activations."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.numerics import TINY, energy
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Activations
from pvit.outputs import Outputs


class Rectified(Detector):
    """`E` of `min(z, t)`, with `t` a percentile of the training activations (arXiv 2111.12797)."""

    name = "react"
    needs_classes = True
    needs_fit = True
    statistics = (Activations,)
    fitted = ("weight", "bias", "ceiling")

    weight: Tensor
    bias: Tensor
    ceiling: Tensor

    def __init__(self, percentile: float = 90.0) -> None:
        super().__init__()
        self.require(1 <= percentile <= 100, "percentile must lie from 1 to 100")
        self.percentile = percentile

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        head = self.head_of(reference)
        ceiling = float(np.percentile(reference[Activations].values, self.percentile))
        return head._asdict() | {"ceiling": head.bias.new_tensor([ceiling])}

    def score_rows(self, rows: Outputs) -> Tensor:
        clipped = torch.minimum(rows.features, self.ceiling)
        return energy(functional.linear(clipped, self.weight, self.bias))


class Sharpened(Detector):
    """The factor `s = exp(Σz / Σkept)`, where the largest share `keep` of `z` is kept.

    It measures how peaked `z` is only if no entry is negative, which the fit checks on the first
    block of training rows.
    """

    needs_classes = True
    needs_fit = True
    fitted: ClassVar[tuple[str, ...]] = ("bias",)

    bias: Tensor

    def __init__(self, keep: float) -> None:
        super().__init__()
        # The factor can reach exp(1 / keep), and must stay within float32.
        self.require(0.02 <= keep <= 1, "keep must be a share from 0.02 to 1")
        self.keep = keep

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        if reference.first.features.amin() < 0:
            raise Unsuitable(
                f"{self.name} assumes features that are never negative, as after a ReLU, "
                "and these have negative entries."
            )
        head = self.head_of(reference)._asdict()
        return {key: head[key] for key in self.fitted}

    def peaks(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The kept values and their columns, (N, kept) each, and the factor (N, 1)."""
        width = int(features.shape[1])
        kept = max(width - round(width * (1 - self.keep)), 1)
        values, columns = features.topk(kept, sorted=False)
        ratio = features.sum(1, keepdim=True) / values.sum(1, keepdim=True).clamp_min(TINY)
        return values, columns, ratio.exp()


class Pruned(Sharpened):
    """`E` of the kept entries of `z` times `s`, the rest zero (Djurisic et al., ASH-S)."""

    name = "ash"
    fitted = ("weight", "bias")

    weight: Tensor

    def __init__(self, keep: float = 0.1) -> None:
        super().__init__(keep)

    def score_rows(self, rows: Outputs) -> Tensor:
        values, columns, factor = self.peaks(rows.features)
        pruned = torch.zeros_like(rows.features).scatter(1, columns, values * factor)
        return energy(functional.linear(pruned, self.weight, self.bias))


class Scaled(Sharpened):
    """`E` of `s · z` (Xu et al., arXiv 2310.00227). Its logits are `s(l − b) + b`."""

    name = "scale"

    def __init__(self, keep: float = 0.15) -> None:
        super().__init__(keep)

    def score_rows(self, rows: Outputs) -> Tensor:
        factor = self.peaks(rows.features)[2]
        return energy(factor * (rows.logits - self.bias) + self.bias)

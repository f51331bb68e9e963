"""A seeded random projection for features that are too wide for a covariance or a bank.

It is a count sketch (Charikar et al., 2002): each feature is added, with a random sign, to one of
PROJECTED_WIDTH sums. That keeps inner products on average, and needs no dense matrix.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

MAX_WIDTH = 8192
PROJECTED_WIDTH = 2048


class Projection(NamedTuple):
    """Both tensors are (terms of a sum, PROJECTED_WIDTH). A sign of 0 pads the last row."""

    sources: Tensor
    signs: Tensor

    @classmethod
    def seeded(cls, width: int, device: torch.device) -> Self:
        random, padding = torch.Generator().manual_seed(0), (0, -width % PROJECTED_WIDTH)
        sources = torch.randperm(width, generator=random)
        signs = (2 * torch.randint(2, (width,), generator=random) - 1).float()
        padded = (torch.nn.functional.pad(part, padding) for part in (sources, signs))
        return cls(*(part.view(-1, PROJECTED_WIDTH).to(device) for part in padded))

    def __call__(self, features: Tensor) -> Tensor:
        """From (N, D) to (N, PROJECTED_WIDTH)."""
        return (features[:, self.sources] * self.signs).sum(1)

"""A bank's rows in few bits, and their rough products with queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from pvit.hardware import has_bfloat16, has_int8


class Rough(NamedTuple):
    products: Tensor  # (M, N)
    exact: Tensor  # (N, D): what was rounded of each query
    rounded: Tensor  # (N, D): what that became


class Bfloat16Rows:
    # Rounding a product to bfloat16 moves it by less than this share of the result.
    rounding = 1 / 255
    product_bytes = 2
    # A shortlist for k neighbours has 2k rows and this many. Coarser rounding needs more.
    spare_rows = 32

    def __init__(self, bank: Tensor) -> None:
        self.rows = torch.empty_like(bank, dtype=torch.bfloat16)

    def store(self, rows: slice, exact: Tensor) -> Tensor:
        """Keep these rows, and give them as they were rounded."""
        self.rows[rows] = exact
        return self.rows[rows]

    def finish(self) -> None:
        """Called once all rows are stored."""

    def multiply(self, queries: Tensor) -> Rough:
        rounded = queries.bfloat16()
        return Rough(self.rows @ rounded.T, queries, rounded)


class Int8Rows:
    """Each row has 8 bits and a step of its own. Queries have 7, or AVX2's sums would overflow.

    Only a query's difference from the bank's mean is rounded. The mean's own products are exact.
    """

    rounding = 0.0
    product_bytes = 4
    spare_rows = 96

    def __init__(self, bank: Tensor) -> None:
        self.rows, self.mean = torch.empty_like(bank, dtype=torch.int8), bank.mean(0)
        self.steps, self.sums, self.mean_products = bank.new_empty(3, len(bank))
        self.zeros = torch.zeros(len(bank), dtype=torch.long)

    def store(self, rows: slice, exact: Tensor) -> Tensor:
        steps = exact.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
        self.rows[rows] = levels = (exact / steps).round_()
        self.steps[rows], self.mean_products[rows] = steps[:, 0], exact @ self.mean
        self.sums[rows] = levels.mul_(steps).sum(1)
        return levels

    def finish(self) -> None:
        self.rows = torch.ops.onednn.qlinear_prepack(self.rows, None)

    def multiply(self, queries: Tensor) -> Rough:
        exact = queries - self.mean
        finite = exact.nan_to_num(0, 0, 0)
        # The queries share one step. Clipping a tenth of them a little makes it finer for the rest.
        step = float(finite.abs().amax(1).quantile(0.9).clamp(min=1e-10)) / 63
        levels = (finite / step).round_().clamp_(-63, 63)
        # oneDNN wants unsigned levels. The bias takes their offset out, quicker than it would.
        inputs = (levels + 64).to(torch.uint8), step, 0
        weights = self.rows, self.steps, self.zeros, self.mean_products - 64 * step * self.sums
        plain_floats: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        products = torch.ops.onednn.qlinear_pointwise(*inputs, *weights, *plain_floats)
        return Rough(products.T, exact, levels * step)


def quickest_rounding(device: torch.device) -> type[Bfloat16Rows | Int8Rows] | None:
    if has_bfloat16(device):
        return Bfloat16Rows
    return Int8Rows if has_int8(device) else None

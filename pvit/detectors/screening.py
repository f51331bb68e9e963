"""An exact search for the largest products with a bank, most of whose arithmetic is in bfloat16.

A first pass in bfloat16 shortlists rows of the bank, and a second gives their products in float32.
A bound on the rounding then proves, for each query, that no other row belongs among the largest.
"""

import torch
from torch import Tensor

from pvit.hardware import has_bfloat16

GROUP = 16
# The first pass holds this many products at a time, in 30 MB.
PRODUCTS = 15_000_000
# Fewer queries would not repay the rounded copy of the bank.
LEAST_QUERIES = 128
# A shortlisted row costs about as much as the first pass saves on this many values of the bank.
LEAST_VALUES = 2**17
# Rounding to bfloat16 moves a number by less than this share of the result.
ROUNDING = 1 / 255


def shortlist_size(k: int) -> int:
    return 2 * k + 32


def is_worth_screening(bank: Tensor, queries: Tensor, k: int) -> bool:
    """Only on a CPU: a GPU may also add in bfloat16, which the bound does not allow for."""
    return (
        bank.is_cpu
        and 4 * GROUP * shortlist_size(k) <= len(bank) <= PRODUCTS // GROUP
        and bank.numel() >= LEAST_VALUES * shortlist_size(k)
        and not (queries.requires_grad or torch.compiler.is_compiling())
        and len(queries) >= LEAST_QUERIES
        and has_bfloat16(bank.device)
    )


class Screen:
    """The rows of `bank` (M, D), each times its entry of `scales` (M,), rounded to bfloat16.

    Their mean is taken out first, which changes no ranking and makes the rounding errors smaller.
    """

    def __init__(self, bank: Tensor, scales: Tensor | None) -> None:
        self.bank, self.scales = bank, scales
        self.centre = bank.mean(0) if scales is None else scales @ bank / len(bank)
        self.rounded = torch.empty_like(bank, dtype=torch.bfloat16)
        lengths = bank.new_empty(2, len(bank))
        for start in range(0, len(bank), 512):
            rows = slice(start, start + 512)
            exact = (
                bank[rows] if scales is None else bank[rows] * scales[rows, None]
            ) - self.centre
            self.rounded[rows] = exact
            lengths[0, rows] = exact.norm(dim=1)
            lengths[1, rows] = exact.sub_(self.rounded[rows]).norm(dim=1)
        self.longest, self.error = lengths.amax(1)

    def largest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """For queries (N, D) of unit length: the k largest products (N, k) among the shortlist, in
        falling order, and whether (N,) they are proved to be the largest of all."""
        rounded, size = queries.bfloat16(), shortlist_size(k)
        step = PRODUCTS // len(self.bank) // GROUP * GROUP
        shortlists = [_top_rows(self.rounded @ part.T, size) for part in rounded.split(step)]
        rough, rows = (torch.cat(parts) for parts in zip(*shortlists, strict=True))
        pairs = zip(rows.split(4), queries.split(4), strict=True)  # Few enough to stay in the cache
        exact = torch.cat([self._products(*pair) for pair in pairs])
        found = (exact if self.scales is None else exact * self.scales[rows]).topk(k).values
        # No row outside the shortlist has a rough product above `last`. By Cauchy-Schwarz, rounding
        # the bank and the query moved it by at most `inputs`, and adding in float32 by `sums`.
        last, longest = rough.amin(1).float(), self.longest + self.error
        inputs = self.error + (queries - rounded).norm(dim=1) * longest
        sums = queries.shape[1] * 2**-23 * (longest + self.centre.norm())
        ceiling = queries @ self.centre + last + ROUNDING * last.abs() + inputs + sums
        return found, found[:, -1] >= ceiling

    def _products(self, rows: Tensor, queries: Tensor) -> Tensor:
        chosen = self.bank.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return chosen.mul_(queries[:, None]).sum(2)


def _top_rows(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each column of (M, N), and their rows, both as (N, k).

    They lie in the k groups of rows whose maxima are largest, or in the rows that fill no group.
    """
    groups = len(values) // GROUP
    maxima = values[: groups * GROUP].unflatten(0, (groups, GROUP)).amax(1)
    best = maxima.T.float().contiguous().topk(k, sorted=False).indices
    rest = torch.arange(groups * GROUP, len(values)).expand(len(best), -1)
    rows = torch.cat([(GROUP * best[..., None] + torch.arange(GROUP)).flatten(1), rest], dim=1)
    found, places = values.T.gather(1, rows).float().topk(k, sorted=False)
    return found, rows.gather(1, places)

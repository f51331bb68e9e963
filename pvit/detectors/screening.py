"""An exact search for the largest products with a bank, most of whose arithmetic is in few bits.

A first pass in bfloat16 or 8-bit integers shortlists rows of the bank, and a second gives their
products in float32. A bound on the rounding then proves, for each query, that no other row belongs
among the largest.
"""

import torch
from torch import Tensor

from pvit.detectors.rounding import quickest_rounding

GROUP = 16
# The first pass holds this much at a time. Larger blocks would be mapped afresh each time.
PRODUCT_BYTES = 30_000_000
# Fewer queries would not repay the rounded copy of the bank.
LEAST_QUERIES = 128
# A shortlisted row costs about as much as the first pass saves on this many values of the bank.
LEAST_VALUES = 2**17


def is_worth_screening(bank: Tensor, queries: Tensor, k: int) -> bool:
    """Only on a CPU: a GPU may also add in bfloat16, which the bound does not allow for."""
    if not bank.is_cpu or queries.requires_grad or torch.compiler.is_compiling():
        return False
    if not (kind := quickest_rounding(bank.device)):
        return False
    size = 2 * k + kind.spare_rows
    return (
        4 * GROUP * size <= len(bank) <= PRODUCT_BYTES // kind.product_bytes // GROUP
        and bank.numel() >= LEAST_VALUES * size
        and len(queries) >= LEAST_QUERIES
    )


class Screen:
    """The rows of `bank` (M, D), each times its entry of `scales` (M,), rounded to few bits.

    Their mean is taken out first, which changes no ranking and makes the rounding errors smaller.
    """

    def __init__(self, bank: Tensor, scales: Tensor | None) -> None:
        self.bank, self.scales = bank, scales
        self.centre = bank.mean(0) if scales is None else scales @ bank / len(bank)
        kind = quickest_rounding(bank.device)
        assert kind is not None
        self.rounded = kind(bank)
        lengths = bank.new_empty(2, len(bank))
        for start in range(0, len(bank), 512):
            rows = slice(start, start + 512)
            exact = (
                bank[rows] if scales is None else bank[rows] * scales[rows, None]
            ) - self.centre
            lengths[0, rows] = exact.norm(dim=1)
            lengths[1, rows] = exact.sub_(self.rounded.store(rows, exact)).norm(dim=1)
        self.longest, self.error = lengths.amax(1)
        self.rounded.finish()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy rounds the bank again, since oneDNN's own layout cannot be pickled."""
        return Screen, (self.bank, self.scales)

    def largest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """For queries (N, D) of unit length: the k largest products (N, k) among the shortlist, in
        falling order, and whether (N,) they are proved to be the largest of all."""
        step = PRODUCT_BYTES // self.rounded.product_bytes // len(self.bank) // GROUP * GROUP
        size = 2 * k + self.rounded.spare_rows
        shortlists = [self._shortlist(part, size) for part in queries.split(step)]
        rows, ceiling = (torch.cat(parts) for parts in zip(*shortlists, strict=True))
        few = max(1, 400 // size)  # Their rows stay in the cache.
        pairs = zip(rows.split(few), queries.split(few), strict=True)
        exact = torch.cat([self._products(*pair) for pair in pairs])
        found = (exact if self.scales is None else exact * self.scales[rows]).topk(k).values
        return found, found[:, -1] >= ceiling

    def _shortlist(self, queries: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Rows (N, size) of the bank, and (N,) the most that any other row's product can be."""
        products, exact, rounded = self.rounded.multiply(queries)
        rough, rows = _top_rows(products, size)
        # No row outside the shortlist has a rough product above `last`. By Cauchy-Schwarz, rounding
        # the bank and the query moved it by at most `inputs`, and adding in float32 by `sums`.
        last, longest = rough.amin(1), self.longest + self.error
        inputs = self.error * exact.norm(dim=1) + (exact - rounded).norm(dim=1) * longest
        sums = queries.shape[1] * 2**-23 * (2 * longest + self.centre.norm())
        output = self.rounded.rounding * last.abs()
        return rows, queries @ self.centre + last + output + inputs + sums

    def _products(self, rows: Tensor, queries: Tensor) -> Tensor:
        chosen = self.bank.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return chosen.mul_(queries[:, None]).sum(2)


def _top_rows(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each column of (M, N), and their rows, both as (N, k).

    They lie in the k groups of rows whose maxima are largest, or in the rows that fill no group.
    """
    groups = len(values) // GROUP
    grouped = values[: groups * GROUP].unflatten(0, (GROUP, groups))
    # Reduce in the order of memory, which is many times quicker.
    maxima = grouped.amax(0).T if values.is_contiguous() else grouped.permute(2, 0, 1).amax(1)
    best = maxima.float().contiguous().topk(k, sorted=False).indices
    rest = torch.arange(groups * GROUP, len(values)).expand(len(best), -1)
    rows = torch.cat([(best[..., None] + groups * torch.arange(GROUP)).flatten(1), rest], dim=1)
    found, places = values.T.gather(1, rows).float().topk(k, sorted=False)
    return found, rows.gather(1, places)

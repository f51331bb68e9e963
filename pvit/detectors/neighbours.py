"""Detectors that search a bank of training features: exactly, in blocks, and once for them all."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from pvit.detectors.base import Detector
from pvit.detectors.numerics import energy, to_float64, unit
from pvit.detectors.reference import Reference
from pvit.detectors.screening import Screen, is_worth_screening
from pvit.detectors.statistics import Bank
from pvit.outputs import Outputs

# With 512 queries, a tile of similarities takes 25 MB.
TILE_ROWS = 12_288
GROUP = 16


class Neighbours(Detector):
    """Scores a row from its k largest similarities to the bank, (M, D) of unit length."""

    needs_fit = True
    statistics = (Bank,)
    fitted: ClassVar[tuple[str, ...]] = ("bank", "ranks")

    bank: Tensor
    ranks: Tensor  # 1 to k. As a shape, the fitted k is saved with the state and fixed in a trace.

    _screen: Screen | None = None

    @property
    def scales(self) -> Tensor | None:
        """(M,). Neighbours are ranked by their cosines times these, or else by the cosines."""
        return None

    def screen(self) -> Screen:
        """The bank's rounded copy, which is made at the first large search and then kept."""
        kept = self._screen
        if not (kept and kept.bank is self.bank and kept.scales is self.scales):
            kept = self._screen = Screen(self.bank, self.scales)
        return kept

    def confidence(self, largest: Tensor, logits: Tensor) -> Tensor:
        """The score (N,), from the k largest similarities (N, k) in any order."""
        raise NotImplementedError

    def score_rows(self, rows: Outputs) -> Tensor:
        return search([self], rows.logits, rows.features)[:, 0]

    def shares_bank(self, other: "Neighbours", compare: bool) -> bool:
        """Whether both hold one tensor or, if it is worth it to `compare`, equal copies."""
        ours, theirs = self.bank, other.bank
        if ours.device != theirs.device or ours.shape != theirs.shape:
            return False
        return ours.data_ptr() == theirs.data_ptr() or (compare and torch.equal(ours, theirs))


def search(detectors: Sequence[Neighbours], logits: Tensor, features: Tensor) -> Tensor:
    """Scores (N, len(detectors)) of detectors with the same bank, which share its products."""
    queries, most = unit(features), max(len(each.ranks) for each in detectors)
    find = _screened if is_worth_screening(detectors[0].bank, queries, most) else _in_tiles
    pairs = zip(detectors, find(detectors, queries), strict=True)
    return torch.stack([each.confidence(to_float64(found), logits) for each, found in pairs], 1)


def _screened(detectors: Sequence[Neighbours], queries: Tensor) -> list[Tensor]:
    """As `_in_tiles`, which is left only the queries whose neighbours a `Screen` cannot prove."""
    searches: dict[int, tuple[Tensor, Tensor]] = {}
    for each in sorted(detectors, key=lambda each: -len(each.ranks)):
        if id(each.scales) not in searches:
            searches[id(each.scales)] = each.screen().largest(queries, len(each.ranks))
    found = [searches[id(each.scales)][0][:, : len(each.ranks)].clone() for each in detectors]
    unproved = ~torch.stack([proved for _, proved in searches.values()]).all(0)
    if unproved.any():
        for values, exact in zip(found, _in_tiles(detectors, queries[unproved]), strict=True):
            values[unproved] = exact
    return found


def _in_tiles(detectors: Sequence[Neighbours], queries: Tensor) -> list[Tensor]:
    """For each detector, the k largest similarities (N, k) in any order."""
    bank = detectors[0].bank
    candidates: list[list[Tensor]] = [[] for _ in detectors]
    spare = None
    for start in range(0, len(bank), TILE_ROWS):
        tile = slice(start, start + TILE_ROWS)
        cosines = torch.mm(bank[tile], queries.T, out=spare if tile.stop <= len(bank) else None)
        # Writing over this tile asks for no new pages, but suits neither autograd nor autocast.
        spare = None if cosines.requires_grad or cosines.dtype != bank.dtype else cosines
        for detector, found in zip(detectors, candidates, strict=True):
            out = spare if found is candidates[-1] else None  # Nobody reads the cosines after it.
            scales = detector.scales
            values = cosines if scales is None else torch.mul(cosines, scales[tile, None], out=out)
            found.append(_shortlist(values, len(detector.ranks)))
            if sum(part.shape[0] for part in found) > TILE_ROWS:
                found[:] = [_largest(torch.cat(found), len(detector.ranks))]
    pairs = zip(detectors, candidates, strict=True)
    return [_largest(torch.cat(found), len(detector.ranks)).T for detector, found in pairs]


def _largest(values: Tensor, k: int) -> Tensor:
    """The k largest of each column, in any order."""
    return _shortlist(values, k).topk(min(k, values.shape[0]), dim=0, sorted=False).values


def _shortlist(values: Tensor, k: int) -> Tensor:
    """A copy of a few values of each column, among which are its k largest.

    Those lie within the k groups of rows whose maxima are largest, and taking maxima is many times
    quicker than `topk`.
    """
    rows = values.shape[0]
    if rows < 4 * GROUP * k:
        return values.topk(min(k, rows), dim=0, sorted=False).values
    grouped = rows - rows % GROUP
    groups = values[:grouped].unflatten(0, (GROUP, -1))
    best = groups.amax(0).topk(k, dim=0, sorted=False).indices
    return torch.cat([groups.gather(1, best.expand(GROUP, -1, -1)).flatten(0, 1), values[grouped:]])


def _bank_state(bank: Bank, k: int) -> dict[str, Tensor]:
    ranks = torch.arange(1, min(k, len(bank.features)) + 1, device=bank.features.device)
    return {"bank": bank.features, "ranks": ranks}


class NearestNeighbour(Neighbours):
    """Minus the distance from `z / ‖z‖` to its k-th nearest in the bank (Sun et al., ICML 2022).

    `k` defaults to 50, or to half the bank's rows of the rarest class where that is less, so that
    the k-th neighbour can still be of the row's own class.
    """

    name = "knn"

    def __init__(self, k: int | None = None) -> None:
        super().__init__()
        self.require(
            k is None or (isinstance(k, int) and k >= 1), "k must be a whole number from 1"
        )
        self.k = k

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        bank = reference[Bank]
        return _bank_state(bank, self.k or min(50, max(bank.rarest // 2, 1)))

    def confidence(self, largest: Tensor, logits: Tensor) -> Tensor:
        return -(2 - 2 * largest.amin(1)).abs().sqrt()


class MeanNeighbour(NearestNeighbour):
    """The mean cosine to the k nearest training features."""

    name = "knn-mean"

    def __init__(self, k: int = 10) -> None:
        super().__init__(k)

    def confidence(self, largest: Tensor, logits: Tensor) -> Tensor:
        return largest.mean(1)


class NeighbourGuided(Neighbours):
    """`E` times the mean of the k largest `E_i · cos(z, z_i)` (Park et al., arXiv 2309.14888)."""

    name = "nnguide"
    needs_classes = True
    fitted = (*Neighbours.fitted, "energies")

    energies: Tensor

    def __init__(self, k: int = 10) -> None:
        super().__init__()
        self.require(isinstance(k, int) and k >= 1, "k must be a whole number from 1")
        self.k = k

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        bank = reference[Bank]
        return _bank_state(bank, self.k) | {"energies": bank.energies}

    @property
    def scales(self) -> Tensor:
        return self.energies

    def confidence(self, largest: Tensor, logits: Tensor) -> Tensor:
        return energy(logits) * largest.mean(1)

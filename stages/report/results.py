"""The stored results, in the shapes that the sections of the report ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pvit.networks.spec import Curves
from stages.common.catalog import Catalog
from stages.config import Config
from stores.scores import AUTO, GUIDED, Columns, Row, Scores


def method(row: Row) -> str:
    """The name of a row's detector, as `bundle.detector` takes it."""
    return AUTO if row.detector == AUTO else f"{row.network}/{row.detector}"


@dataclass(frozen=True)
class Results:
    catalog: Catalog
    scores: Scores

    @property
    def config(self) -> Config:
        return self.catalog.config

    @cached_property
    def columns(self) -> Columns:
        return self.scores.columns(self.config.workspace.scores)

    @property
    def curves(self) -> dict[str, Curves]:
        return {name: self.catalog.manifest(name).curves for name in self.catalog.trained}

    @cached_property
    def ranking(self) -> list[Row]:
        """Each detector's mean over the OOD sets, best first. Empty without OOD sets.

        Where `auto` is a single detector, it stands for that one, and is not its own runner-up.
        """
        terms = self.scores.choice.terms
        same_as_auto = (terms[0].network, terms[0].detector) if len(terms) == 1 else None
        means = [row for row in self.means if (row.network, row.detector) != same_as_auto]
        return sorted(means, key=_rank)

    @property
    def means(self) -> list[Row]:
        return [row for row in self.scores.rows if row.ood_set == "mean"]

    @property
    def auto(self) -> Row | None:
        return next((row for row in self.means if row.detector == AUTO), None)

    @property
    def guided(self) -> list[Row]:
        """The means of PViT's guided energies."""
        return [row for row in self.means if row.detector in GUIDED]

    def best(self, network: str, among: Sequence[str] = ()) -> Row | None:
        """The best mean of the network's single detectors, or of those `among` them."""
        own = (row for row in self.means if row.network == network and row.detector != AUTO)
        wanted = (row for row in own if not among or row.detector in among)
        return min(wanted, key=_rank, default=None)

    def on(self, mean: Row, ood_set: str) -> Row:
        """The same detector's figures on one OOD set."""
        key = (mean.network, mean.detector, ood_set)
        return next(r for r in self.scores.rows if (r.network, r.detector, r.ood_set) == key)

    def auto_scores(self, split: str) -> np.ndarray:
        return self.columns[self.scores.choice.classifier, split, AUTO]

    def class_name(self, network: str, split: str, row: int, column: str = "predicted") -> str:
        """An image's class by `predicted` or `labels`. Empty where it has no label."""
        position = int(self.columns[network, split, column][row])
        return self.catalog.manifest(network).spec.classes[position] if position >= 0 else ""


def _rank(row: Row) -> tuple[float, float]:
    return -row.auroc, row.fpr95

"""Fit detectors on a network's `train` store, and score its other stores with them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open

from pvit.combination import Combination, Floor
from pvit.detectors import Detector, Reference, create, fit_all, score_all
from pvit.errors import PvitError
from pvit.fitting.heads import collect
from pvit.fitting.rare import fit_floor
from pvit.hardware import Hardware
from pvit.networks.spec import WEIGHTS_FILE
from pvit.outputs import Head, Outputs
from pvit.progress import progress
from pvit.terms import RareClasses, Term
from stages.common.catalog import Catalog
from stages.common.groups import counted_rows
from stores.outputs import Store


@dataclass(frozen=True)
class OnDevice:
    """A store's chunks on a device. It can be read more than once."""

    store: Store
    hardware: Hardware

    def __iter__(self) -> Iterator[Outputs]:
        folder = self.store.folder
        with progress(
            f"score {folder.parent.name}: {folder.stem}", total=self.store.manifest.rows
        ) as bar:
            for rows in self.store:
                yield rows.to(self.hardware.scoring_device)
                bar.update(len(rows))


class Fitter:
    """Keeps what it has fitted until `forget`, so that no detector is fitted twice."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.hardware = Hardware.choose(catalog.config.runtime.device)
        self._fitted: dict[str, dict[str, Detector]] = {}

    def head(self, network: str) -> Head:
        folder = self.catalog.network_folder(network)
        self.catalog.manifest(network).verify(folder, self.catalog.remedy(network))
        with safe_open(folder / WEIGHTS_FILE, "pt") as weights:
            return Head(weights.get_tensor("weight"), weights.get_tensor("bias"))

    def fit(self, network: str, names: Sequence[str]) -> tuple[dict[str, Detector], dict[str, str]]:
        """The named detectors that suit the network, fitted, and for each other one the reason."""
        config, fitted = self.catalog.config, self._fitted.setdefault(network, {})
        new = {name: create(name) for name in names if name not in fitted}
        reasons = {}
        for name, detector in new.items():
            if detector.needs_prior and not self.catalog.manifest(network).spec.prior:
                reasons[name] = f"{name} needs a network that has a prior."
            elif detector.needs_fit and not config.has_train:
                reasons[name] = f"{name} needs training images."
        learning = {n: each for n, each in new.items() if each.needs_fit and n not in reasons}
        if learning:
            rows = OnDevice(self.catalog.store(network, "train"), self.hardware)
            reference = Reference(rows, self.head(network), config.score.bank_size)
            reasons |= fit_all(learning, reference)
        fitted |= {name: detector for name, detector in new.items() if name not in reasons}
        return {name: fitted[name] for name in names if name in fitted}, reasons

    def forget(self, network: str) -> None:
        self._fitted.pop(network, None)

    def combination(self, terms: Sequence[Term], rare: RareClasses | None = None) -> Combination:
        for network in dict.fromkeys(term.network for term in terms):
            _, reasons = self.fit(network, [t.detector for t in terms if t.network == network])
            if reasons:
                raise PvitError(f"On {network}, {next(iter(reasons.values()))}")
        detectors = [self._fitted[term.network][term.detector] for term in terms]
        if rare is None:
            return Combination(terms, detectors)
        combination = Combination(terms, detectors, self._floor(rare), rare.network)
        return combination.to(self.hardware.scoring_device)

    def _floor(self, rare: RareClasses) -> Floor | None:
        split, store = self.catalog.split("train"), self.catalog.store(rare.network, "train")
        labels, rows = np.full(split.rows, -1), counted_rows(self.catalog.config, split)
        labels[rows] = split.labels(split.classes)[rows]
        chunks = (
            {"features": store.read("features", number), "labels": own}
            for number, own in enumerate(
                np.split(labels, range(0, split.rows, split.shard_size)[1:])
            )
        )
        positions = np.array([split.classes.index(name) for name in rare.images])
        return fit_floor(*collect(chunks, len(split.classes)), positions, rare.level, rare.spread)

    def combined_scores(self, detector: Combination, split: str) -> np.ndarray:
        names = list(dict.fromkeys(term.network for term in detector.terms))
        stores = [self.catalog.store(name, split) for name in names]
        chunks = zip(*(OnDevice(store, self.hardware) for store in stores), strict=True)
        parts = (detector.score(dict(zip(names, chunk, strict=True))) for chunk in chunks)
        scores = np.concatenate([part.cpu().numpy() for part in parts])
        if not (finite := np.isfinite(scores)).all():
            path = stores[0].column("paths")[finite.argmin()]
            raise PvitError(f"The detector gave NaN or infinity for {path}.")
        return scores

    def scores(
        self, network: str, split: str, detectors: Mapping[str, Detector]
    ) -> dict[str, np.ndarray]:
        """Each detector's score of each image, and `predicted` and `labels`."""
        parts: list[dict[str, np.ndarray]] = []
        for rows in OnDevice(self.catalog.store(network, split), self.hardware):
            columns = {"predicted": rows.logits.argmax(dim=1), "labels": rows.arrays()["labels"]}
            columns |= score_all(detectors, rows)
            parts.append({name: column.cpu().numpy() for name, column in columns.items()})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

"""Fit detectors on a network's `train` store, and score its other stores with them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open

from pvit.combination import Combination
from pvit.detectors import Detector, Reference, create, fit_all, score_all
from pvit.errors import PvitError
from pvit.hardware import Hardware
from pvit.networks.spec import WEIGHTS_FILE
from pvit.outputs import Head, Outputs
from pvit.terms import Term
from stages.catalog import Catalog
from stages.progress import progress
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

    def combination(self, terms: Sequence[Term]) -> Combination:
        for network in dict.fromkeys(term.network for term in terms):
            _, reasons = self.fit(network, [t.detector for t in terms if t.network == network])
            if reasons:
                raise PvitError(f"On {network}, {next(iter(reasons.values()))}")
        return Combination(terms, [self._fitted[term.network][term.detector] for term in terms])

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

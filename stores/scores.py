"""What scoring leaves on disk: each image's scores, the metrics, and the choice of detector."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from pvit.files import file_digest
from pvit.manifest import Manifest, Record, check_file
from pvit.terms import Choice

REMEDY = "Run `pipeline score`."
SCORES_FILE = "scores.safetensors"
CHOICE_FOLDER = "choice"
AUTO = "auto"
GUIDED = ("pge-ce", "pge-ed", "pge-kl")

Columns = dict[tuple[str, str, str], np.ndarray]
"""One value an image, by network, split and column. A column is a detector's name, `predicted` or
`labels`. `auto` is filed under the network that classifies for it."""


class Row(Record):
    """One line of metrics.csv. Figures are in percent, and intervals hold 95%."""

    network: str
    detector: str
    ood_set: str
    """An OOD set's name, or `mean`, `mean-near` or `mean-far`."""
    auroc: float
    fpr95: float
    id_rejected95: float
    aupr_in: float
    aupr_out: float
    auroc_low: float
    auroc_high: float
    fpr95_low: float
    fpr95_high: float
    id_images: int
    ood_images: int


class Scores(Manifest):
    choice: Choice
    detectors: dict[str, list[str]]
    """For each network, the detectors that were scored."""
    left_out: dict[str, dict[str, str]]
    """For each network, why each other detector was not."""
    ood_sets: list[str]
    accuracy: dict[str, float]
    """Of each network on `test`, in percent. Empty with one class, or with no labels."""
    agreement: dict[str, dict[str, float]]
    """How often each trained network predicts its prior's class, by split, in percent."""
    rows: list[Row]
    digest: str

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The network and the detector of each column of scores, `auto` first."""
        singles = ((network, name) for network, names in self.detectors.items() for name in names)
        return [(self.choice.classifier, AUTO), *singles]

    def verify(self, folder: Path) -> None:
        check_file(folder / SCORES_FILE, self.digest, REMEDY)
        Choice.read(folder / CHOICE_FOLDER, REMEDY, self.choice.fingerprint)

    def columns(self, folder: Path) -> Columns:
        self.verify(folder)
        arrays: dict[Any, np.ndarray] = load_file(folder / SCORES_FILE)
        return {tuple(key.split("/", 2)): values for key, values in arrays.items()}


def write_scores(folder: Path, columns: Columns, fields: Mapping[str, Any]) -> Scores:
    """The choice is also written apart, since the bundle depends on it and on no OOD set."""
    folder.mkdir()
    arrays = {"/".join(key): np.ascontiguousarray(values) for key, values in columns.items()}
    (folder / SCORES_FILE).write_bytes(save(arrays))
    scores = Scores(digest=file_digest(folder / SCORES_FILE), **fields)
    scores.choice.write(folder / CHOICE_FOLDER)
    scores.write(folder)
    return scores

"""Judge networks and detectors with no OOD data: held-out classes play the unknown ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvit.detectors import Reference, create, fit_all, score_all
from pvit.fitting.folds import Fold
from pvit.fitting.heads import Sample, fit_head
from pvit.fitting.rows import NetworkRows
from pvit.outputs import Head, Outputs, take_rows
from pvit.terms import Term

CANDIDATES = ("kernel-ridge", "rmds-shrunk", "vim", "nnguide", "nci", "knn-mean", "energy")


class Played(NamedTuple):
    """One network's outputs in one fold, with labels as positions among the kept classes."""

    head: Head
    fit: Outputs
    known: Outputs
    unknown: Outputs
    far: Outputs


class FoldScores(NamedTuple):
    """Standardised on the known rows."""

    known: np.ndarray
    unknown: np.ndarray
    far: np.ndarray


Rehearsed = Mapping[str, Sequence[FoldScores]]
"""One network's scores, by detector and fold."""


def play_frozen(network: NetworkRows, folds: Sequence[Fold], classes: list[str]) -> list[Played]:
    """A head is fitted anew without the held-out classes. A network's own only loses their rows."""
    played = []
    for fold in folds:
        kept = np.array([network.spec.classes.index(classes[each]) for each in fold.kept])
        fit, known, unknown = (
            take_rows(network.outputs[split], rows) for split, rows in fold.splits_and_rows
        )
        fitting, checking = (
            Sample(part.features.numpy(), _positions(part.arrays()["labels"].numpy(), kept))
            for part in (fit, known)
        )
        head = network.head.take(kept) if network.own_head else None
        head = head or fit_head(fitting, checking, len(kept))
        far = fit.features[:0] if network.far is None else network.far
        played.append(
            Played(
                head,
                _with_head(head, fit.features, fitting.labels),
                _with_head(head, known.features, checking.labels),
                _with_head(head, unknown.features),
                _with_head(head, far),
            )
        )
    return played


def score_folds(played: Sequence[Played], names: Sequence[str] = CANDIDATES) -> Rehearsed:
    """The scores of those detectors that suit every fold."""
    folds = [_score_fold(each, names) for each in played]
    return {n: [fold[n] for fold in folds] for n in names if folds and all(n in f for f in folds)}


def _score_fold(played: Played, names: Sequence[str]) -> dict[str, FoldScores]:
    detectors = {name: create(name) for name in names}
    for name in fit_all(detectors, Reference(played.fit, played.head)):
        del detectors[name]
    parts = [score_all(detectors, rows) for rows in (played.known, played.unknown, played.far)]
    terms = [Term(network="", detector=name).standardised(parts[0][name]) for name in detectors]
    return {
        term.detector: FoldScores(*(term.scale(part[term.detector]).numpy() for part in parts))
        for term in terms
    }


def to_arrays(rehearsed: Rehearsed) -> dict[str, np.ndarray]:
    """For one safetensors file."""
    return {
        f"{detector}/{number}/{part}": values
        for detector, folds in rehearsed.items()
        for number, scores in enumerate(folds)
        for part, values in scores._asdict().items()
    }


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Rehearsed:
    folds = len({key.split("/")[1] for key in arrays})
    return {
        name: [
            FoldScores(*(arrays[f"{name}/{number}/{part}"] for part in FoldScores._fields))
            for number in range(folds)
        ]
        for name in CANDIDATES
        if f"{name}/0/known" in arrays
    }


def _positions(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each label's position in `kept`, which holds them all."""
    return (labels[:, None] == kept).argmax(axis=1)


def _with_head(head: Head, features: Tensor, labels: np.ndarray | None = None) -> Outputs:
    truth = None if labels is None else torch.from_numpy(labels)
    return Outputs(head(features), features, labels=truth)

"""Rank sums of detectors on frozen networks by holding known classes out, with no OOD data."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from pvit.detectors import Reference, create, fit_all, score_all
from pvit.fitting.heads import Sample, fit_head
from pvit.metrics import auroc
from pvit.outputs import Head, Outputs
from pvit.terms import Term

FOLDS = 3
MIN_CLASSES = 4

# A candidate takes at most one detector from each family: those that read the logits, those that
# fit Gaussians to the features, and those that search for neighbours.
FAMILIES = (
    ("fdbd", "maxlogit", "nnguide"),
    ("rmds-shrunk", "mahalanobis-shrunk", "vim"),
    ("knn", "knn-mean"),
)
SUMS = [
    names
    for picks in product(*((*family, "") for family in FAMILIES))
    if (names := tuple(filter(None, picks)))
]

Candidate = tuple[tuple[str, ...], tuple[str, ...]]
"""Networks, and the detectors that are summed on each of them."""
Ranking = dict[Candidate, float]


class NetworkSample(NamedTuple):
    """One network's features of some known images."""

    train: Sample
    val: Sample
    own_head: Head | None = None


def rank_candidates(samples: Mapping[str, NetworkSample], classes: int, seed: int) -> Ranking:
    """Each candidate's mean AUROC over the folds.

    For a fold of the classes, the head and the detectors are fitted on the others; a network's
    own head just loses the fold's rows. The others' `val` rows then serve as known images, and the
    fold's rows as unknown ones.
    """
    groups = [(name,) for name in samples] + ([tuple(samples)] if len(samples) > 1 else [])
    results: dict[Candidate, list[float]] = {}
    for held in np.array_split(np.random.default_rng(seed).permutation(classes), FOLDS):
        folds = {name: _score_fold(*each, held, classes) for name, each in samples.items()}
        for networks, detectors in product(groups, SUMS) if all(folds.values()) else ():
            pairs = [folds[network][detector] for network in networks for detector in detectors]
            known, unknown = (sum(side) for side in zip(*pairs, strict=True))
            results.setdefault((networks, detectors), []).append(auroc(known, unknown))
    return {candidate: float(np.mean(values)) for candidate, values in results.items()}


def _score_fold(
    train: Sample, val: Sample, own_head: Head | None, held: np.ndarray, classes: int
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each detector's standardised scores of the known and the held-out rows, if both exist."""
    kept = np.setdiff1d(np.arange(classes), held)
    fit, known = (
        Sample(part.features[rows], np.searchsorted(kept, part.labels[rows]))
        for part in (train, val)
        for rows in [np.isin(part.labels, kept)]
    )
    unknown = train.features[np.isin(train.labels, held)][: max(1000, len(known.labels))]
    if len(known.labels) < 2 or not len(unknown):
        return {}
    head = own_head.take(kept) if own_head else fit_head(fit, known, len(kept))

    def outputs(features: np.ndarray, labels: Iterable[int] | None = None) -> Outputs:
        rows = torch.from_numpy(features)
        return Outputs(head(rows), rows, labels=None if labels is None else torch.tensor(labels))

    detectors = {name: create(name) for family in FAMILIES for name in family}
    fit_all(detectors, Reference(outputs(*fit), head))
    inside, outside = (score_all(detectors, outputs(rows)) for rows in (known.features, unknown))
    terms = {name: Term(network="", detector=name).standardised(inside[name]) for name in detectors}
    return {name: (t.scale(inside[name]), t.scale(outside[name])) for name, t in terms.items()}

"""Out-of-distribution detectors on logits and features. Higher scores mean more in-distribution."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import Tensor

from pvit.detectors import gaussian, geometry, guided, logits, neighbours, shaping, smoothed, vim
from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Statistic
from pvit.errors import PvitError
from pvit.outputs import Outputs

__all__ = ["DETECTORS", "Detector", "Reference", "Unsuitable", "create", "fit_all", "score_all"]

DETECTORS: dict[str, type[Detector]] = {
    kind.name: kind
    for kind in (
        guided.CrossEntropyGuided,
        guided.DistanceGuided,
        guided.DivergenceGuided,
        logits.MaxSoftmax,
        logits.MaxLogit,
        logits.Energy,
        logits.GeneralisedEntropy,
        gaussian.Mahalanobis,
        gaussian.UnitMahalanobis,
        gaussian.RelativeMahalanobis,
        gaussian.UnitRelativeMahalanobis,
        gaussian.SingleGaussian,
        vim.VirtualLogit,
        neighbours.NearestNeighbour,
        neighbours.NeighbourGuided,
        shaping.Rectified,
        shaping.Pruned,
        shaping.Scaled,
        geometry.BoundaryDistance,
        geometry.CollapseProximity,
        smoothed.ShrunkMahalanobis,
        smoothed.ShrunkRelativeMahalanobis,
        smoothed.MeanNeighbour,
    )
}


def create(name: str, **settings: Any) -> Detector:
    """A new detector, by its name in `DETECTORS`."""
    if name not in DETECTORS:
        nearest = get_close_matches(name.lower(), DETECTORS, n=1, cutoff=0)[0]
        raise PvitError(f"There is no detector {name!r}. Did you mean {nearest!r}?")
    known = DETECTORS[name].setting_names()
    for key in settings:
        if key not in known:
            raise PvitError(f"{name} has no setting {key!r}. It has: {', '.join(known) or 'none'}.")
    return DETECTORS[name](**settings)


def fit_all(detectors: Mapping[str, Detector], reference: Reference) -> dict[str, str]:
    """Fit every detector from one shared pass over the rows; `vim` takes a second.

    Very wide features take one more, for the detectors that read their projection.
    Returns, by name, why each detector that does not suit these rows was left unfitted.
    """
    wanted: dict[Reference, list[type[Statistic]]] = {}
    for detector in detectors.values():
        wanted.setdefault(reference.suited_to(detector.statistics), []).extend(detector.statistics)
    for rows, kinds in wanted.items():
        rows.gather(kinds)
    reasons = {}
    for name, detector in detectors.items():
        try:
            detector.fit(reference)
        except Unsuitable as reason:
            reasons[name] = str(reason)
    return reasons


def score_all(detectors: Mapping[str, Detector], outputs: Outputs) -> dict[str, Tensor]:
    """Each detector's `score`, with one search for those that have the same bank."""
    for detector in detectors.values():
        detector.check(outputs)
    searchers = {
        name: each for name, each in detectors.items() if isinstance(each, neighbours.Neighbours)
    }
    # Comparing two banks costs about as much as searching one for a few dozen rows.
    compare = len(outputs) >= 64
    scores: dict[str, Tensor] = {}
    while searchers:
        name, first = searchers.popitem()
        group = {name: first} | {
            key: each for key, each in searchers.items() if first.shares_bank(each, compare)
        }
        found = first.in_blocks(outputs, partial(neighbours.search, list(group.values())))
        scores |= zip(group, (column.clone() for column in found.T), strict=True)
        searchers = {key: each for key, each in searchers.items() if key not in group}
    return {
        name: scores[name] if name in scores else detector.score(outputs)
        for name, detector in detectors.items()
    }

"""Out-of-distribution detectors on logits and features. Higher scores mean more in-distribution."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pvit.detector_names import PYTORCH_OOD, DetectorName
from pvit.detectors import gaussian, geometry, guided, kernel, logits, neighbours, shaping, vim
from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.plugins import Plugin, as_plugin, class_in_file
from pvit.detectors.pytorch_ood import adapter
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
        gaussian.ShrunkMahalanobis,
        gaussian.ShrunkRelativeMahalanobis,
        neighbours.MeanNeighbour,
        kernel.KernelRidge,
    )
}


def create(name: str, /, **settings: Any) -> Detector:
    """A new detector, such as `knn`, `knn(k=5)`, `mine.py:Nearness` or `pytorch-ood:ViM(d=64)`.

    A file that is named is run. Keywords add to the settings in the text.
    """
    parsed = DetectorName.parse(name)
    return create_from(Path(), parsed._replace(settings=parsed.settings | settings))


def create_from(root: Path, name: DetectorName) -> Detector:
    """As `create`, with the path of a file starting at `root`."""
    if name.file:
        return _construct(class_in_file(root / name.file, name.name), name)
    return _construct(_installed(name), name)


def restore(text: str, state: Mapping[str, Tensor], factories: Mapping[str, Any]) -> Detector:
    """A bundle's detector. It runs no file: a class of the user's must be among `factories`."""
    name = DetectorName.parse(text)
    if name.source in ("", PYTORCH_OOD):
        return _construct(_installed(name), name).load_state(state)
    failure = PvitError(
        f"This bundle's detector is your own class {name.name!r}, which is run only if you pass "
        f"it: `--factory FILE.py:{name.name}`, or `factories=` in Python."
    )
    for key, kind in factories.items():
        if key.rpartition(":")[2] == name.name:
            try:
                return _construct(kind, name).load_state(state)
            except PvitError as error:  # Another file's class of that name may be the right one.
                failure = error
    raise failure


def _installed(name: DetectorName) -> type[Detector]:
    if name.source == PYTORCH_OOD:
        return adapter(name.name)
    if name.source:
        raise PvitError(f"Give the file of {name}, as in mine.py:{name.name}.")
    if name.name not in DETECTORS:
        nearest = get_close_matches(name.name.lower(), DETECTORS, n=1, cutoff=0)[0]
        raise PvitError(f"There is no detector {name.name!r}. Did you mean {nearest!r}?")
    return DETECTORS[name.name]


def _construct(kind: Any, name: DetectorName) -> Detector:
    built = as_plugin(kind, str(name)) if name.source else kind
    known, bare = kind.setting_names(), name._replace(settings={})
    for key in name.settings:
        if key not in known:
            raise PvitError(f"{bare} has no setting {key!r}. It has: {', '.join(known) or 'none'}.")
    try:
        return built(**name.settings)
    except TypeError:
        raise PvitError(f"{name} has a setting of the wrong type.") from None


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
        name: each
        for name, each in detectors.items()
        if isinstance(each, neighbours.Neighbours) and not isinstance(each, Plugin)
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

"""The `compare` command: two workspaces' detectors, side by side on the images that both have."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pvit import metrics
from pvit.errors import PvitError
from stages.common.catalog import Catalog
from stages.common.scores import current_scores
from stages.config import Config
from stores.scores import AUTO


class Difference(NamedTuple):
    """One figure in percent, and the paired 95% interval of `second - first`."""

    first: float
    second: float
    low: float
    high: float


class Line(NamedTuple):
    network: str
    """Both names, where they differ."""
    detector: str
    auroc: Difference
    fpr95: Difference


class Comparison(NamedTuple):
    ood_sets: list[str]
    """Each figure is the mean over these."""
    lines: list[Line]
    notes: list[str]
    """What differs between the workspaces, and what is left out for that reason."""


class _Side:
    def __init__(self, config: Config) -> None:
        self.config, self.catalog = config, Catalog(config)
        self.scores = current_scores(self.catalog)
        self.columns = self.scores.columns(config.workspace.scores)

    def rows(self, split: str) -> dict[tuple[str, int], int]:
        """Each image's row, by the digest of its bytes and its number among identical images."""
        seen: Counter[str] = Counter()
        rows: dict[tuple[str, int], int] = {}
        for shard in self.catalog.split(split).shards if split in self.config.splits else ():
            for digest in shard.index().digests:
                rows[digest, seen[digest]] = len(rows)
                seen[digest] += 1
        return rows


def run(first: Config, second: Config, ood_sets: Sequence[str] = ()) -> Comparison:
    """The notes call the workspaces A and B. Without `ood_sets`, all that both have are used."""
    sides = a, b = _Side(first), _Side(second)
    notes: list[str] = []
    if a.rows("train").keys() != b.rows("train").keys():
        notes.append("The training images differ.")
    known = _shared_rows(a, b, "test", notes)
    if not known.size:
        raise PvitError("The workspaces' images differ: they share no image in `test`.")
    unknown = {}
    for name in dict.fromkeys(ood_sets or [*first.data.ood, *second.data.ood]):
        if name in first.data.ood and name in second.data.ood:
            if (rows := _shared_rows(a, b, f"ood-{name}", notes)).size:
                unknown[name] = rows
        elif ood_sets:
            raise PvitError(f"Both workspaces must have the OOD set {name!r}.")
        else:
            owner = "A" if name in first.data.ood else "B"
            notes.append(f"The images differ: only {owner} has the OOD set {name}. It is left out.")
    if not unknown:
        raise PvitError("The workspaces share no image in an OOD set of the same name.")

    def measure(side: int, network: str, detector: str) -> tuple[np.ndarray, np.ndarray]:
        """AUROC and FPR95 (2,), and those of the resamples (resamples, 2)."""
        columns = sides[side].columns
        inside = columns[network, "test", detector][known[side]]
        outside = [columns[network, f"ood-{n}", detector][r[side]] for n, r in unknown.items()]
        figures = [(metrics.auroc(inside, each), metrics.fpr95(inside, each)) for each in outside]
        resampled = metrics.bootstrap(inside, outside, first.score.bootstrap, first.seed)
        return np.mean(figures, axis=0), resampled.mean(axis=1)

    lines = []
    for ours, theirs, detector in _shared_detectors(a, b, notes):
        before, before_resampled = measure(0, ours, detector)
        after, after_resampled = measure(1, theirs, detector)
        low, high = metrics.interval(after_resampled - before_resampled)
        auroc, fpr95 = map(Difference._make, np.stack([before, after, low, high], 1).tolist())
        network = ours if ours == theirs else f"{ours} / {theirs}"
        lines.append(Line(network, detector, auroc, fpr95))
    return Comparison(list(unknown), lines, notes)


def _shared_rows(a: _Side, b: _Side, split: str, notes: list[str]) -> np.ndarray:
    """The rows (2, N) of the same images on each side."""
    ours, theirs = a.rows(split), b.rows(split)
    shared = sorted(ours.keys() & theirs.keys())
    if not len(shared) == len(ours) == len(theirs):
        used = f"Only the {len(shared):,} in both are used." if shared else "None is in both."
        notes.append(
            f"The images differ in `{split}`: A has {len(ours):,} and B {len(theirs):,}. {used}"
        )
    return np.array([[rows[image] for image in shared] for rows in (ours, theirs)], dtype=int)


def _shared_detectors(a: _Side, b: _Side, notes: list[str]) -> list[tuple[str, str, str]]:
    """A's network, B's network and the detector. Priors that only one side has pair in order."""
    ours, theirs = a.scores.detectors, b.scores.detectors
    spare = (
        [n for n in a.catalog.priors if n not in theirs],
        [n for n in b.catalog.priors if n not in ours],
    )
    networks = [*((name, name) for name in ours if name in theirs), *zip(*spare, strict=False)]
    shared = [(x, y, name) for x, y in networks for name in ours[x] if name in theirs[y]]
    for side, (letter, scored) in enumerate({"A": ours, "B": theirs}.items()):
        paired = {(each[side], each[2]) for each in shared}
        for network, names in scored.items():
            if alone := [name for name in names if (network, name) not in paired]:
                notes.append(f"Only {letter} scored these on {network}: {', '.join(alone)}.")
    choices = a.scores.choice, b.scores.choice
    if choices[0].formula != choices[1].formula:
        notes.append(f"`auto` is {choices[0].formula} in A, and {choices[1].formula} in B.")
    return [(choices[0].classifier, choices[1].classifier, AUTO), *shared]

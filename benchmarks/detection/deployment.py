"""What `scan` and `teach` gain over `detect` with the same bundle, from stored rows.

python -m benchmarks.detection.deployment development|final WORKSPACE... [--variant NAME]...

With --shifted, development calibrates and tests on another source than it trains on.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import typer
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

from benchmarks.detection.deployment_tasks import RATE, Task, from_bundle, from_training
from pipeline.tables import print_table
from pvit.bundle.batch import Scanner, discovery_level, unknown_share
from pvit.bundle.kinds import find_kinds
from pvit.bundle.lessons import Lessons, TeachSettings, answer, fit_lessons
from pvit.bundle.rows import UNKNOWN, FeatureRows, Kept
from pvit.bundle.together import ScanSettings
from pvit.calibration import p_values

BATCH = 1000
DISCOVERY_RATE = 0.1
EXAMPLES, NEW_CLASS_EXAMPLES, MARKED_KNOWN = 5, 10, 200
CLASS_SPLITS = 3
# A row's name, how it is judged against `detect`, and its target.
TARGETS = {
    "scan, 25% unknown: missed": ("ratio", 0.55),
    "scan, 10% unknown: missed": ("ratio", 0.7),
    "scan, one unknown: missed": ("points", 5),
    "scan, no unknown: false alarms": ("rate", 100 * RATE),
    "scan, 25% unknown: false discoveries": ("rate", 100 * DISCOVERY_RATE),
    "teach, five of each class: missed": ("ratio", 0.45),
    "teach, a class not shown: missed": ("points", 3),
}
VARIANTS: dict[str, ScanSettings | TeachSettings] = {
    "scan": ScanSettings(),
    "scan-unwhitened": ScanSettings(shrinkage=1000),
    "scan-no-excess": ScanSettings(excess_weight=0),
    "scan-no-neighbours": ScanSettings(weight=0, evidence=(-2, -1)),
    "scan-no-evidence": ScanSettings(evidence=(-2, -1)),
    "scan-unmatched": ScanSettings(match_classes=False),
    "scan-unsplit": ScanSettings(split_calibration=False),
    "teach": TeachSettings(),
    "teach-unwhitened": TeachSettings(shrinkage=1000),
    "teach-steep": TeachSettings(weight=2.5),
    "teach-unhinged": TeachSettings(hinge=0),
}


class Figure(NamedTuple):
    """Shares from 0 to 1."""

    name: str
    detect: float
    ours: float


def final(workspaces: Mapping[str, Path], seeds: int = 20) -> None:
    """With each workspace's bundle, its unused `test` images and `ood-near`."""
    tasks = {name: [from_bundle(path)] for name, path in workspaces.items()}
    report("scan and teach", tasks, seeds, [ScanSettings(), TeachSettings()])


def development(
    workspaces: Mapping[str, Path],
    seeds: int = 2,
    variants: Sequence[str] = ("scan", "teach"),
    shifted: bool = False,
) -> None:
    """With classes held out of the training split. All settings are chosen here."""
    chosen = {name: VARIANTS[name] for name in variants}
    tasks = {
        name: list(from_training(path, CLASS_SPLITS, shifted)) for name, path in workspaces.items()
    }
    for name, settings in chosen.items():
        report(f"{name}, on held-out classes", tasks, seeds, [settings])


@torch.no_grad()
def report(
    title: str,
    tasks: Mapping[str, list[Task]],
    seeds: int,
    settings: Iterable[ScanSettings | TeachSettings],
) -> None:
    """Each cell is `detect → ours`, in percent. The rates get all the seeds, and the rest half."""
    figures: dict[str, dict[str, list[Figure]]] = defaultdict(lambda: defaultdict(list))
    for own in settings:
        for name, splits in tasks.items():
            for number, task in enumerate(splits):
                for seed in range(seeds):
                    random, whole = np.random.default_rng([number, seed]), seed % 2 == 0
                    if isinstance(own, ScanSettings):
                        found = _scan(task, own, random, whole)
                    else:
                        found = _teach(task, own, random) if whole else iter(())
                    for figure in found:
                        figures[figure.name][name].append(figure)
    lines = []
    for name in sorted(figures, key=lambda name: [*TARGETS, name].index(name)):
        means = [100 * np.mean([each[1:] for each in figures[name][t]], axis=0) for t in tasks]
        detect, ours = np.mean(means, axis=0)
        cells = [_cell(*pair) for pair in (*means, (detect, ours))]
        lines.append((name, *cells, _verdict(name, detect, ours)))
    print()
    print_table([f"{title}, in %", *tasks, "mean", "target"], [lines], 1)


def _cell(detect: float, ours: float) -> str:
    return f"{ours:.1f}" if np.isnan(detect) else f"{detect:.1f} → {ours:.1f}"


def _verdict(name: str, detect: float, ours: float) -> str:
    if name not in TARGETS:
        return ""
    kind, target = TARGETS[name]
    value = {"ratio": ours / max(detect, 1e-9), "points": ours - detect, "rate": ours}[kind]
    return f"{kind} {value:.2f} {'≤' if value <= target else '>'} {target:g}"


def _share(mask: Tensor) -> float:
    return float(mask.sum() / max(len(mask), 1))


def _p(kept: Kept, rows: FeatureRows, lessons: Lessons | None = None) -> Tensor:
    """The p-values that `detect` gives."""

    def scores(own: FeatureRows) -> Tensor:
        assert own.scores is not None
        return answer(lessons, own.features, own.scores, own.labels).scores

    return p_values(scores(kept.calibration).sort().values, scores(rows))


def _scan(
    task: Task, settings: ScanSettings, random: np.random.Generator, whole: bool
) -> Iterator[Figure]:
    def batch(own: Task, share: float, least: int = 0) -> tuple[FeatureRows, np.ndarray]:
        """The rows, with the unknown ones first, and those ones' kinds."""
        size = min(BATCH, len(own.known) / (1 - share), len(own.unknown) / max(share, 1e-9))
        unknown = random.permutation(len(own.unknown))[: max(int(size * share), least)]
        known = random.permutation(len(own.known))[: int(size) - len(unknown)]
        parts = [own.unknown.take(unknown), own.known.take(known)]
        return FeatureRows.concatenate(parts), own.kinds[unknown]

    def both(kept: Kept, scanner: Scanner, rows: FeatureRows) -> tuple[Tensor, Tensor]:
        return _p(kept, rows), scanner.score(scanner.judge(rows)).p_values

    # The rates hold on average over calibration sets, so these rows draw a new one.
    pool = FeatureRows.concatenate([task.kept.calibration, task.known])
    drawn, rest = np.split(random.permutation(len(pool)), [len(task.kept.calibration)])
    redrawn = task._replace(
        kept=task.kept._replace(calibration=pool.take(drawn)), known=pool.take(rest)
    )
    scanner = Scanner(redrawn.kept, settings=settings)
    rows, _ = batch(redrawn, 0, least=1)
    alone, together = both(redrawn.kept, scanner, rows)
    yield Figure("scan, one unknown: missed", float(alone[0] > RATE), float(together[0] > RATE))
    pair = both(redrawn.kept, scanner, rows.take(np.arange(1, len(rows))))
    yield Figure("scan, no unknown: false alarms", *(_share(p <= RATE) for p in pair))
    rows, kinds = batch(redrawn, 0.25)
    found = [p <= discovery_level(p, DISCOVERY_RATE) for p in both(redrawn.kept, scanner, rows)]
    is_known = torch.arange(len(rows)) >= len(kinds)
    yield Figure("scan, 25% unknown: false discoveries", *(_share(is_known[f]) for f in found))
    yield Figure(
        "scan, 25% unknown: found at that discovery rate", *(_share(f[~is_known]) for f in found)
    )
    if not whole:
        return
    scanner = Scanner(task.kept, settings=settings)
    for share in (0.1, 0.25):
        rows, kinds = batch(task, share)
        pair = both(task.kept, scanner, rows)
        missed = (_share(p[: len(kinds)] > RATE) for p in pair)
        yield Figure(f"scan, {share:.0%} unknown: missed", *missed)
    yield Figure(
        "scan, 25% unknown: false alarms", *(_share(p[len(kinds) :] <= RATE) for p in pair)
    )
    estimate = unknown_share(pair[1], len(scanner.calibration.scores)).estimate
    yield Figure("scan, 25% unknown: estimated share", np.nan, estimate)
    flagged = (pair[1] <= RATE).nonzero()[:, 0].numpy()
    groups = -1 - np.arange(len(rows))
    for number, kind in enumerate(find_kinds(scanner.judge(rows).rows[flagged], scanner.known)):
        groups[flagged[kind]] = number
    caught = flagged[flagged < len(kinds)]
    agreement = adjusted_rand_score(kinds[caught], groups[caught])
    yield Figure("scan, 25% unknown: groups' adjusted Rand index", np.nan, agreement)
    classes = random.permutation(task.known.labels.unique().numpy())
    rows = task.known.take(np.isin(task.known.labels, classes[: max(len(classes) // 10, 1)]))
    alarms = (_share(p <= RATE) for p in both(task.kept, scanner, rows))
    yield Figure("scan, a tenth of the known classes: false alarms", *alarms)


def _teach(task: Task, settings: TeachSettings, random: np.random.Generator) -> Iterator[Figure]:
    kinds, kept = random.permutation(np.unique(task.kinds)), task.kept

    def taught(shown: np.ndarray, count: int, label: int) -> tuple[Lessons | None, np.ndarray]:
        """The lessons, and which unknown rows are of those kinds but were no examples."""
        picked = [random.permutation(np.flatnonzero(task.kinds == k))[:count] for k in shown]
        examples = task.unknown.take(rows := np.concatenate(picked))
        examples = replace(examples, labels=torch.full_like(examples.labels, label))
        rest = np.isin(task.kinds, shown)
        rest[rows] = False
        return fit_lessons(kept._replace(examples=examples), settings), rest

    def known(rows: FeatureRows, lessons: Lessons | None) -> tuple[float, float]:
        return _share(_p(kept, rows) > RATE), _share(_p(kept, rows, lessons) > RATE)

    def given(rows: FeatureRows, lessons: Lessons | None, label: int) -> float:
        assert rows.scores is not None
        return _share(answer(lessons, rows.features, rows.scores, rows.labels).labels == label)

    lessons, rest = taught(kinds, EXAMPLES, UNKNOWN)
    yield Figure("teach, five of each class: missed", *known(task.unknown.take(rest), lessons))
    yield Figure(
        "teach, five of each class: false alarms", *(1 - s for s in known(task.known, lessons))
    )
    lessons, _ = taught(shown := kinds[: len(kinds) // 2], EXAMPLES, UNKNOWN)
    others = task.unknown.take(~np.isin(task.kinds, shown))
    yield Figure("teach, a class not shown: missed", *known(others, lessons))
    lessons, rest = taught(kinds[:1], NEW_CLASS_EXAMPLES, label := int(kept.known.labels.max()) + 1)
    new, others = task.unknown.take(rest), task.unknown.take(task.kinds != kinds[0])
    yield Figure("teach, ten of a new class: known", *known(new, lessons))
    yield Figure("  given that class", np.nan, given(new, lessons, label))
    yield Figure("  other known images given it", np.nan, given(task.known, lessons, label))
    yield Figure("  other unknown images missed", *known(others, lessons))
    marked = task.known.take(random.permutation(len(task.known))[:MARKED_KNOWN])
    lessons = fit_lessons(kept._replace(examples=marked), settings)
    yield Figure("teach, many known images: missed", *known(task.unknown, lessons))


def main(
    mode: Literal["development", "final"],
    workspaces: list[Path],
    variant: list[str] | None = None,
    shifted: bool = False,
) -> None:
    named = {folder.name: folder for folder in workspaces}
    if mode == "final":
        final(named)
    else:
        development(named, variants=variant or ("scan", "teach"), shifted=shifted)


if __name__ == "__main__":
    typer.run(main)

"""Open-set recognition: some classes are known, and the others must be detected.

Each distinct set of known classes gets a nested workspace, on which the ordinary stages run. So
a run resumes as they do, and a network is trained once however many splits share its classes.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pvit import metrics
from pvit.errors import PvitError
from stages import pack, priors, score, train
from stages.common.catalog import Catalog
from stages.config import Config
from stages.open_set.features import SharedFeatures
from stages.open_set.nested import OTHERS, TRAINING_SPLITS, nested_config, pack_nested
from stages.open_set.protocol import (
    OUTSIDE_CLASSES,
    OUTSIDE_SET,
    Trial,
    published_trials,
    seeded_trials,
)
from stores.scores import AUTO, Scores
from stores.tables import write_csv

log = logging.getLogger(__name__)

FIGURES = ("accuracy", "auroc", "oscr")


class Result(NamedTuple):
    """One detector on one split, in percent."""

    benchmark: str
    network: str
    detector: str
    split: int
    accuracy: float
    auroc: float
    oscr: float


Summary = dict[tuple[str, str, str], dict[str, float]]
"""By benchmark, network and detector: each figure's mean, and its deviation as FIGURE_std."""


def run(
    config: Config, benchmarks: Sequence[str] = (), known: int | None = None, splits: int = 5
) -> Summary:
    """Run the named benchmarks, or else seeded splits with `known` known classes."""
    if not config.has_train:
        raise PvitError("Open-set recognition needs training images: set data.id.train.")
    if benchmarks and known is not None:
        raise PvitError("A published benchmark has its own known classes; leave out --known.")
    pack.run(config)
    catalog = Catalog(config)
    classes = catalog.splits(["train", "test"])["train"].classes
    if not catalog.split("test").classes:
        raise PvitError("Open-set recognition needs test images in class folders.")
    shards = catalog.split("test").shards
    if unlabelled := sum(label < 0 for shard in shards for label in shard.index().labels):
        log.info("%d test images have no class, so they are left out.", unlabelled)
    trials = [
        trial
        for name in dict.fromkeys(benchmarks)
        for trial in published_trials(name, classes)[:splits]
    ] or seeded_trials(classes, known, splits, config.seed)
    outside = _outside_classes(config) if any(trial.outside for trial in trials) else {}
    shared = SharedFeatures(
        catalog, [*TRAINING_SPLITS, "test", *([f"ood-{OUTSIDE_SET}"] if outside else [])]
    )
    results: list[Result] = []
    for names in dict.fromkeys(trial.known for trial in trials):
        alike = [trial for trial in trials if trial.known == names]
        log.info("Known classes: %s.", ", ".join(names))
        sets = sorted({OUTSIDE_SET if trial.outside else OTHERS for trial in alike})
        nested = nested_config(config, names, sets)
        pack_nested(catalog, nested, names)
        shared.copy_to(Catalog(nested))
        priors.run(nested)
        train.run(nested)
        scores = score.run(nested)
        results += (row for trial in alike for row in _measure(nested, scores, trial, outside))
    return _write(config, results)


def _outside_classes(config: Config) -> dict[str, int]:
    """The position of each CIFAR-100 image's class, by its path. Packing drops OOD labels."""
    if OUTSIDE_SET not in config.data.ood:
        raise PvitError(f"CIFAR+N needs CIFAR-100's test images as the OOD set `{OUTSIDE_SET}`.")
    items = pack.open_images(config, f"ood-{OUTSIDE_SET}").items()
    labels = {item.path: item.label or "" for item in items}
    classes = {name: position for position, name in enumerate(sorted(set(labels.values())))}
    if len(classes) != OUTSIDE_CLASSES:
        raise PvitError(
            f"The OOD set `{OUTSIDE_SET}` must hold {OUTSIDE_CLASSES} classes, not {len(classes)}."
        )
    return {path: classes[label] for path, label in labels.items()}


def _measure(
    nested: Config, scores: Scores, trial: Trial, outside: dict[str, int]
) -> Iterator[Result]:
    columns, classifier = scores.columns(nested.workspace.scores), scores.choice.classifier
    split = f"ood-{OUTSIDE_SET if trial.outside else OTHERS}"
    paths = Catalog(nested).store(classifier, split).column("paths").tolist()
    chosen = [trial.outside is None or outside[path] in trial.outside for path in paths]
    for network, detector in scores.pairs:
        known = columns[network, "test", detector]
        unknown = columns[network, split, detector][chosen]
        is_correct = columns[network, "test", "predicted"] == columns[network, "test", "labels"]
        figures = (
            100 * is_correct.mean(),
            metrics.auroc(known, unknown),
            metrics.oscr(known, is_correct, unknown),
        )
        # The network behind `auto` may differ from one split to the next.
        shown = AUTO if detector == AUTO else network
        yield Result(
            trial.benchmark, shown, detector, trial.number, *(round(float(f), 3) for f in figures)
        )


def _write(config: Config, results: list[Result]) -> Summary:
    """results/open-set/BENCHMARK.csv holds the summary, and BENCHMARK-splits.csv each split."""
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        groups.setdefault(result[:3], []).append(result)
    summary: Summary = {}
    for key, group in groups.items():
        summary[key] = {"splits": len(group)}
        for figure in FIGURES:
            values = [getattr(result, figure) for result in group]
            summary[key][figure] = round(float(np.mean(values)), 3)
            summary[key][f"{figure}_std"] = round(float(np.std(values)), 3)
    folder, work = config.workspace.results / "open-set", config.workspace.work
    for name in dict.fromkeys(result.benchmark for result in results):
        rows = [
            {"benchmark": benchmark, "network": network, "detector": detector, **figures}
            for (benchmark, network, detector), figures in summary.items()
            if benchmark == name
        ]
        write_csv(folder / f"{name}.csv", list(rows[0]), rows, work)
        each = (result._asdict() for result in results if result.benchmark == name)
        write_csv(folder / f"{name}-splits.csv", Result._fields, each, work)
    return summary

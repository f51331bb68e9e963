"""Few training images, on the frozen priors: cutting them into splits against cross-fitting.

A third of the classes is held out of the training split. The known classes' other training images
measure the false alarms. No test or OOD image is read.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.tables import print_table
from pvit.calibration import is_flagged
from pvit.fitting.assembly import assemble
from pvit.fitting.auto import choose
from pvit.fitting.cut import Known
from pvit.fitting.fitter import Fitter
from pvit.fitting.in_memory import Part, cut_parts, head_for, outputs_by_split
from pvit.fitting.rows import NetworkRows, Rows
from pvit.fitting.splits import USUAL_SHARE, Splitter
from pvit.outputs import take_rows
from stages.common.catalog import Catalog
from stages.common.rows import open_rows
from stages.config import Config

RATE = 0.05
MAX_CLASSES = 30
MEASURED_ROWS = 1000


def run(configs: Mapping[str, Config], images: int, seeds: int) -> None:
    lines = []
    for task, config in configs.items():
        catalog = Catalog(config)
        rows = open_rows(catalog, ["train"], catalog.priors)
        trials = np.array([trial for n in range(seeds) if (trial := _trial(rows, images, n))])
        if len(trials):
            means, deviations = 100 * trials.mean(axis=0), 100 * trials.std(axis=0)
            lines.append(
                (task, *(f"{m:.1f} ± {d:.1f}" for m, d in zip(means, deviations, strict=True)))
            )
    print(f"{images} images; in percent, mean ± deviation over {seeds} seeds\n")
    header = ["task", "caught, split", "false alarms", "caught, cross-fitted", "false alarms"]
    print_table(header, [lines], left=1)


def _trial(rows: Rows, images: int, seed: int) -> list[float]:
    """Nothing, if the task has too few different images."""
    random, train = np.random.default_rng(seed), rows.splits["train"]
    drawn = random.permutation(len(rows.classes))[:MAX_CLASSES]
    kept, labels = np.sort(drawn[len(drawn) // 3 :]), train.labels[train.counted]
    order = random.permutation(len(labels))
    known = order[np.isin(labels[order], kept)]
    if len(known) < images + 100:
        return []
    truth = np.where(np.isin(labels, kept), np.searchsorted(kept, labels), -1)
    used = [Known(str(row), str(truth[row]), None) for row in known[:images]]
    splitter = Splitter({"calibration": None, "val": USUAL_SHARE}, RATE, seed)
    cut = cut_parts(used, np.arange(images), np.zeros(images, bool), splitter)
    parts = {name: part._replace(members=known[part.members]) for name, part in cut.items()}
    unknown = order[np.isin(labels[order], np.setdiff1d(drawn, kept))]
    for name, members in (("unknown", unknown), ("new", known[images:])):
        parts[name] = Part(members[:MEASURED_ROWS], np.empty(0, int))
    classes, networks = [rows.classes[each] for each in kept], {}
    for name, own in rows.networks.items():
        features = take_rows(own.outputs["train"], train.counted).features
        head = head_for(features, truth, parts, len(kept))
        spec = own.spec.model_copy(update={"classes": classes})
        networks[name] = NetworkRows(spec, head, outputs_by_split(features, head, truth, parts))
    small = Rows(classes, {n: parts[n].rows(truth) for n in cut}, networks, rows.guide)
    figures = []
    for is_cut in (False, True):
        fitter = Fitter(replace(small, calibration_is_cut=is_cut))
        _, detector, calibration, *_ = assemble(fitter, choose(fitter, seed=seed), RATE, seed)
        for split in ("unknown", "new"):
            scores = fitter.combined_scores(detector, split)
            figures.append(float(is_flagged(calibration.numpy(), scores, RATE).mean()))
    return figures

"""What bfloat16 does to a bundle's AUROC and false alarms, on its own workspace's images.

A CPU without bfloat16 emulates it, at about a tenth of the speed.
"""

from collections.abc import Iterator

import numpy as np

import pvit
from benchmarks.harness import Options
from pvit.metrics import auroc
from stages import params
from stages.common.catalog import Catalog
from stages.common.scores import scored_splits

COLUMNS = ("float32", "bfloat16", "change")
MOST_ROWS = 1000


def run(options: Options) -> Iterator[tuple[str, float, float, float]]:
    catalog = Catalog(params.load(options.bundle.absolute().parent.parent))
    full, reduced = (_figures(options, catalog, precision) for precision in COLUMNS[:2])
    for name in full:
        yield name, full[name], reduced[name], reduced[name] - full[name]


def _figures(options: Options, catalog: Catalog, precision: str) -> dict[str, float]:
    bundle, scores, figures = pvit.load(options.bundle, options.device, precision), {}, {}
    for name, split in catalog.splits(scored_splits(catalog.config)).items():
        drawn = np.random.default_rng(0).permutation(split.rows)  # `test` is sorted by class.
        rows = np.sort(drawn[: options.count(MOST_ROWS)])
        results = bundle.detect(split.image(row)[2] for row in rows)
        scores[name] = np.array([result.score for result in results], float)
        if name == "test":
            alarms = [result.verdict == "unknown" for result in results]
            figures[f"false alarms on {len(rows)} of test"] = 100 * float(np.mean(alarms))
        else:
            figures[f"AUROC on {len(rows)} of {name}"] = auroc(scores["test"], scores[name])
    return figures

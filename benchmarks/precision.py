"""What bfloat16 and OpenVINO do to a bundle's AUROC and false alarms, on its workspace's images.

A CPU without bfloat16 emulates it, at about a tenth of the speed.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

import pvit
from benchmarks.harness import Options
from pvit.metrics import auroc
from stages import params
from stages.common.catalog import Catalog
from stages.common.scores import scored_splits

COLUMNS = ("torch in float32", "this way", "change")
MOST_ROWS = 1000


def run(options: Options) -> Iterator[tuple[str, float, float, float]]:
    catalog = Catalog(params.load(options.bundle.absolute().parent.parent))
    plain, *others = product(options.backends, ("float32", "bfloat16"))
    before = _figures(options, catalog, *plain)
    for backend, precision in others:
        for name, figure in _figures(options, catalog, backend, precision).items():
            yield f"{backend} in {precision}: {name}", before[name], figure, figure - before[name]


def _figures(options: Options, catalog: Catalog, backend: str, precision: str) -> dict[str, float]:
    bundle = pvit.load(options.bundle, options.device, precision, backend=backend)
    scores, figures, threshold = {}, {}, bundle.manifest.threshold
    used = set(threshold.rows if threshold and threshold.split == "test" else ())
    for name, split in catalog.splits(scored_splits(catalog.config)).items():
        drawn = np.random.default_rng(0).permutation(split.rows)  # `test` is sorted by class.
        rows = np.sort(drawn[: options.count(MOST_ROWS)])
        results = bundle.detect(split.image(row)[2] for row in rows)
        scores[name] = np.array([result.score for result in results], float)
        if name == "test":
            pairs = zip(rows, results, strict=True)
            alarms = [result.verdict == "unknown" for row, result in pairs if row not in used]
            figures[f"false alarms on {len(alarms)} of test"] = 100 * float(np.mean(alarms))
        else:
            figures[f"AUROC on {len(rows)} of {name}"] = auroc(scores["test"], scores[name])
    return figures

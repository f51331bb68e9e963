"""python -m benchmarks.peers WORKSPACE: pytorch-ood's best detector for each OOD set, and `auto`.

The peer gets the workspace's frozen prior: the same features, head and splits. Its best is picked
afterwards, by FPR95 on each OOD set itself, which no user could do.
"""

from pathlib import Path

import typer

from benchmarks.detectors import SHARED, peer_scores
from pipeline.tables import print_table
from pvit import metrics
from pvit.detectors import create
from pvit.outputs import Outputs
from stages import params
from stages.common.catalog import Catalog
from stages.common.scores import current_scores, scored_splits


def main(workspace: Path) -> None:
    catalog = Catalog(params.load(workspace))
    prior, splits = catalog.config.guide, scored_splits(catalog.config)
    train, *parts = (Outputs.concatenate(catalog.store(prior, name)) for name in ["train", *splits])
    head, queries = catalog.network(prior).head, Outputs.concatenate(parts)
    trials = {name: (name, create(name).settings) for name in SHARED if name != "knn"}
    trials["vim"] = ("vim", {"dim": train.features.shape[1] // 2})
    trials |= {f"knn, k={k}": ("knn", {"k": k}) for k in (1, 10, 50)}
    figures: dict[str, list[tuple[float, float, str]]] = {split: [] for split in splits[1:]}
    for label, (name, settings) in trials.items():
        confidence = -peer_scores(name, settings, train, head, queries)
        if confidence.isfinite().all():
            known, *unknown = confidence.split([len(part) for part in parts])
            for split, scores in zip(splits[1:], unknown, strict=True):
                pair = metrics.fpr95(known, scores), -metrics.auroc(known, scores)
                figures[split].append((*pair, label))
    ours = {f"ood-{r.ood_set}": r for r in current_scores(catalog).rows if r.detector == "auto"}
    rows = []
    for split, results in figures.items():
        (fpr95, auroc, label), row = min(results), ours[split]
        mine = f"{row.auroc:.1f} / {row.fpr95:.1f} ({row.fpr95_low:.1f} to {row.fpr95_high:.1f})"
        rows.append((row.ood_set, label, f"{-auroc:.1f} / {fpr95:.1f}", mine))
    print_table(["OOD set", "the peer's best", "AUROC / FPR95", "auto"], [rows], left=2)


if __name__ == "__main__":
    typer.run(main)

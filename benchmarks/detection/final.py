"""The figures on the real OOD sets, beside the best that pytorch-ood can do in hindsight."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.detection.peers import PLAIN, all_scores
from pipeline.tables import print_table
from pvit import metrics
from pvit.calibration import is_flagged
from pvit.files import fingerprint, write_text
from pvit.outputs import Outputs
from stages import bundle, score, train
from stages.common.catalog import Catalog
from stages.common.scores import current_scores, scored_splits, threshold_of
from stages.config import Config
from stores.scores import AUTO, GUIDED, Row
from stores.tables import write_csv


class Peer(NamedTuple):
    fpr95: float
    auroc: float
    name: str

    def __str__(self) -> str:
        return f"{self.name} {self.auroc:.1f} / {self.fpr95:.1f}"


def run_stages(config: Config) -> None:
    train.run(config)
    score.run(config)
    bundle.run(config)


def best_peers(catalog: Catalog, prior: str) -> dict[str, Peer]:
    """For each OOD set, the detector with the least FPR95 on it. The result is kept in `.work`."""
    splits = ["train", *scored_splits(catalog.config)]
    inputs = fingerprint([catalog.store_inputs(prior, split) for split in splits], PLAIN)
    file = catalog.workspace.work / "peers" / f"{inputs}.json"
    if not file.is_file():
        fit, *parts = (Outputs.concatenate(catalog.store(prior, split)) for split in splits)
        figures: dict[str, list[Peer]] = {name: [] for name in catalog.config.data.ood}
        for name, (known, *unknown) in all_scores(fit, catalog.network(prior).head, parts):
            for found, own in zip(figures.values(), unknown, strict=True):
                found.append(Peer(metrics.fpr95(known, own), metrics.auroc(known, own), name))
        best = {n: min(own, key=lambda p: (p.fpr95, -p.auroc)) for n, own in figures.items()}
        write_text(file, json.dumps(best))
    return {name: Peer(*fields) for name, fields in json.loads(file.read_text()).items()}


def report(configs: Mapping[str, Config], csv: Path | None) -> None:
    catalogs = {task: Catalog(config) for task, config in configs.items()}
    _against_peers(catalogs)
    _within_own_table(catalogs)
    _expectations(catalogs)
    if csv:
        rows = (
            {"task": task, **row.model_dump()}
            for task, catalog in catalogs.items()
            for row in current_scores(catalog).rows
            if row.ood_set in catalog.config.data.ood
        )
        columns = ["task", "network", "detector", "ood_set", "auroc", "fpr95"]
        write_csv(csv, columns, ({key: row[key] for key in columns} for row in rows))


def _cell(row: Row) -> str:
    return f"{row.auroc:.1f} / {row.fpr95:.1f}"


def _against_peers(catalogs: Mapping[str, Catalog]) -> None:
    groups, near = [], []
    for task, catalog in catalogs.items():
        peers = {prior: best_peers(catalog, prior) for prior in catalog.priors}
        lines = []
        for row in current_scores(catalog).rows:
            if row.detector == AUTO and row.ood_set in catalog.config.data.ood:
                first = peers[catalog.priors[0]][row.ood_set]
                best, prior = min((own[row.ood_set], name) for name, own in peers.items())
                interval = f"{row.fpr95_low:.1f} to {row.fpr95_high:.1f}"
                lines.append((task, row.ood_set, first, f"{prior} {best}", _cell(row), interval))
                near += [(row.fpr95, first.fpr95, best.fpr95)] if row.ood_set == "near" else []
        groups.append([list(map(str, line)) for line in lines])
    header = ["task", "OOD set", "the peer, first prior", "the peer, best prior", AUTO, "its FPR95"]
    print("AUROC / FPR95, in percent\n")
    print_table(header, groups, left=2)
    ours, first_mean, best_mean = map(fmean, zip(*near, strict=True))
    print(
        f"Mean near FPR95: {ours:.1f}. That is {ours / first_mean:.2f} of the peer's on the first "
        f"prior ({first_mean:.1f}), and {ours / best_mean:.2f} of its best ({best_mean:.1f}).\n"
    )


def _within_own_table(catalogs: Mapping[str, Catalog]) -> None:
    lines = []
    for task, catalog in catalogs.items():
        rows = [row for row in current_scores(catalog).rows if row.ood_set == "near"]
        auto, by_name = rows[0], {(row.network, row.detector): row for row in rows[1:]}
        best = max(rows[1:], key=lambda row: row.auroc)
        keys = [(catalog.guide, "msp"), *(("pvit", name) for name in GUIDED)]
        guided = (f"{by_name[key].auroc:.1f}" if key in by_name else "" for key in keys)
        name, lead = f"{best.network}/{best.detector}", f"{auto.auroc - best.auroc:+.1f}"
        lines.append((task, catalog.guide, name, f"{best.auroc:.1f}", lead, *guided))
    header = ["task", "PViT's prior", "best single row", "AUROC", "auto's lead", "prior's msp"]
    print("Near AUROC\n")
    print_table([*header, *GUIDED], [lines], left=3)
    print()


def _expectations(catalogs: Mapping[str, Catalog]) -> None:
    lines = []
    for task, catalog in catalogs.items():
        scores, rate = current_scores(catalog), catalog.config.bundle.false_alarm_rate
        if expected := scores.choice.expected:
            columns, result = (
                scores.columns(catalog.workspace.scores),
                threshold_of(catalog, scores),
            )
            near = columns[scores.choice.classifier, "ood-near", AUTO]
            caught, (mean, low, high) = (
                is_flagged(result.scores, near, rate).mean(),
                expected.at(rate),
            )
            guess, alarms = f"{mean:.0%} ({low:.0%} to {high:.0%})", result.test
            lines.append((task, guess, f"{caught:.0%}", f"{alarms.alarms / alarms.images:.1%}"))
    print("At the bundle's threshold\n")
    print_table(["task", "expected to catch", "near OOD caught", "false alarms"], [lines], left=1)

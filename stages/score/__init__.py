"""The `score` stage: score every detector on every network's stores, and aggregate the metrics."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pvit.files import replacing, write_text
from pvit.fitting.threshold import Calibrated
from pvit.manifest import StaleError
from stages.common.catalog import Catalog
from stages.common.rows import open_fitter
from stages.common.scores import (
    choice_inputs,
    current_scores,
    score_inputs,
    scored_splits,
    threshold_of,
)
from stages.config import Config
from stages.score import evaluation
from stores.scores import AUTO, GUIDED, Columns, Row, Scores, write_scores
from stores.tables import write_csv

log = logging.getLogger(__name__)


def run(config: Config) -> Scores:
    """Check the stores for damage, then score unless the scores are current."""
    catalog, workspace = Catalog(config), config.workspace
    for name in catalog.networks:
        for split in catalog.splits(config.splits):
            catalog.store(name, split).verify()
    try:
        scores = current_scores(catalog)
    except StaleError:
        scores = _compute(catalog)
    rows = (row.model_dump() for row in scores.rows)
    write_csv(workspace.results / "metrics.csv", list(Row.model_fields), rows, workspace.work)
    headline = _headline(scores, config)
    if config.has_train:
        headline["false_alarms"] = _false_alarms(threshold_of(catalog, scores), config)
    if expected := scores.choice.expected:
        shares = expected.at(config.bundle.false_alarm_rate)
        percents = (round(100 * share, 1) for share in shares)
        headline["expected_catch"] = dict(zip(("rate", "low", "high"), percents, strict=True))
    text = json.dumps(headline, indent=1) + "\n"
    write_text(workspace.results / "metrics.json", text, workspace.work)
    return scores


def _compute(catalog: Catalog) -> Scores:
    from pvit.detectors import DETECTORS, create_from
    from pvit.fitting.auto import choose
    from pvit.fitting.pooling import fit_and_score

    config, fitter = catalog.config, open_fitter(catalog)
    listed = list(DETECTORS) if config.score.detectors is None else config.score.detectors
    for name in config.listed_detectors:  # Show a mistake in one before any long work.
        create_from(config.code_root, name)
    choice = choose(fitter, config.bundle.detector, config.seed, choice_inputs(catalog))
    splits = scored_splits(config)
    wanted = [*splits, "calibration"] if config.has_train else splits
    chosen = fit_and_score(fitter, choice, wanted, config.seed)[1]
    columns: Columns = {(choice.classifier, split, AUTO): own for split, own in chosen.items()}
    detectors, left_out = {}, {}
    for network in catalog.networks:
        fitted, left_out[network] = fitter.fit(network, list(dict.fromkeys(listed)))
        detectors[network] = list(fitted)
        for split in splits:
            scores = fitter.scores(network, split, fitted)
            columns |= {(network, split, name): values for name, values in scores.items()}
        del fitted
        fitter.forget(network)
    table = [(choice.classifier, AUTO), *((n, each) for n in detectors for each in detectors[n])]
    classifiers = [n for n in catalog.networks if len(catalog.manifest(n).spec.classes) > 1]
    fields = {
        "fingerprint": score_inputs(catalog),
        "choice": choice,
        "detectors": detectors,
        "left_out": left_out,
        "ood_sets": list(config.data.ood),
        "accuracy": evaluation.accuracy(columns, classifiers),
        "agreement": evaluation.agreement(columns, dict.fromkeys(catalog.trained, catalog.guide)),
        "rows": [row for pair in table for row in evaluation.metric_rows(config, columns, *pair)],
    }
    with replacing(catalog.workspace.scores, catalog.workspace.work) as folder:
        return write_scores(folder, columns, fields)


def _headline(scores: Scores, config: Config) -> dict[str, Any]:
    """The mean over the OOD sets for `auto` and the guided energies, and each accuracy."""
    headline: dict[str, Any] = {}
    for row in scores.rows:
        if row.ood_set == "mean" and row.detector in (AUTO, *GUIDED):
            headline[row.detector] = {"auroc": row.auroc, "fpr95": row.fpr95}
    if (chosen := f"pge-{config.score.guidance}") in headline:
        headline["pge"] = headline[chosen]
    agreement = {name: by_split["test"] for name, by_split in scores.agreement.items()}
    return headline | {"accuracy": scores.accuracy, "agreement": agreement}


def _false_alarms(result: Calibrated, config: Config) -> dict[str, Any]:
    """In percent, as every figure in metrics.json is."""
    test = result.test
    shares = {"target": config.bundle.false_alarm_rate}
    if test.images:
        shares |= {"rate": test.alarms / test.images, "low": test.low, "high": test.high}
    percents = {key: round(100 * share, 3) for key, share in shares.items()}
    return percents | {"images": test.images, "threshold_from": result.threshold.split}


def export(config: Config, target: Path) -> None:
    """Write each image's path, split and scores as CSV, one column a network and detector."""
    catalog = Catalog(config)
    scores = current_scores(catalog)
    columns, classifier = scores.columns(config.workspace.scores), scores.choice.classifier
    named = {name if name == AUTO else f"{n}/{name}": (n, name) for n, name in scores.pairs}

    def rows() -> Iterator[dict[str, Any]]:
        for split in scored_splits(config):
            store = catalog.store(classifier, split)
            classes = [*store.manifest.classes, ""]
            table = {
                "path": store.column("paths").tolist(),
                "label": [classes[n] for n in columns[classifier, split, "labels"]],
                "class": [classes[n] for n in columns[classifier, split, "predicted"]],
            } | {key: columns[n, split, name].tolist() for key, (n, name) in named.items()}
            for values in zip(*table.values(), strict=True):
                yield dict(zip(table, values, strict=True), split=split)

    write_csv(target, ["path", "split", "label", "class", *named], rows())
    log.info("Wrote %s.", target)

"""Compute the rows of the results table from each image's scores."""

from collections.abc import Iterator, Mapping

import numpy as np

from pvit import metrics
from pvit.errors import PvitError
from stages.config import Config
from stores.scores import Columns, Row


def metric_rows(config: Config, columns: Columns, network: str, detector: str) -> Iterator[Row]:
    """One row for each OOD set, then for their mean, and for the near and the far ones."""
    names = list(config.data.ood)
    if not names:
        return
    known = columns[network, "test", detector]
    unknown = [columns[network, f"ood-{name}", detector] for name in names]
    if not all(np.isfinite(scores).all() for scores in (known, *unknown)):
        raise PvitError(f"On {network}, {detector} gave scores that are NaN or infinite.")
    figures = [metrics.evaluate(known, scores) for scores in unknown]
    resampled = metrics.bootstrap(known, unknown, config.score.bootstrap, config.seed)
    near = [n for n, name in enumerate(names) if name in config.data.near]
    far = [n for n in range(len(names)) if near and n not in near]
    groups = {name: [n] for n, name in enumerate(names)}
    groups |= {"mean": list(range(len(names))), "mean-near": near, "mean-far": far}
    for group, members in groups.items():
        if not members:
            continue
        low, high = metrics.interval(resampled[:, members].mean(axis=1))
        values = {key: np.mean([figures[n][key] for n in members]) for key in figures[0]}
        values |= {"auroc_low": low[0], "auroc_high": high[0]}
        values |= {"fpr95_low": low[1], "fpr95_high": high[1]}
        yield Row(
            network=network,
            detector=detector,
            ood_set=group,
            id_images=len(known),
            ood_images=sum(len(unknown[n]) for n in members),
            **{key: round(float(value), 3) for key, value in values.items()},
        )


def accuracy(columns: Columns, networks: list[str]) -> dict[str, float]:
    """On the labelled images of `test`."""
    figures = {}
    for name in networks:
        predicted, labels = columns[name, "test", "predicted"], columns[name, "test", "labels"]
        if (labelled := labels >= 0).any():
            figures[name] = _percent(predicted[labelled] == labels[labelled])
    return figures


def agreement(columns: Columns, priors: Mapping[str, str]) -> dict[str, dict[str, float]]:
    """For each network in `priors`, how often it predicts the same class as its prior."""
    return {
        name: {
            split: _percent(predicted == columns[prior, split, column])
            for (network, split, column), predicted in columns.items()
            if network == name and column == "predicted"
        }
        for name, prior in priors.items()
    }


def _percent(flags: np.ndarray) -> float:
    return round(100 * float(flags.mean()), 3)

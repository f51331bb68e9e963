"""Run the optional priors on the first shards, and record which of them are used."""

import logging
import math
from functools import partial

import numpy as np
import torch

from pvit.fitting.folds import make_folds
from pvit.fitting.selection import Selected, sample_sizes, select, unrehearsed
from stages.common.catalog import Catalog
from stages.common.inference import Inference
from stages.common.priors import load_for_features, tried_priors
from stages.common.ranks import Ranks
from stores.selection import Selection

log = logging.getLogger(__name__)


def write_selection(catalog: Catalog, ranks: Ranks) -> None:
    selected, bodies = _select(catalog, ranks)
    log.info(selected.reason)
    inputs = catalog.selection_inputs()
    selection = Selection(fingerprint=inputs, sampled=bodies, **selected._asdict())
    ranks.on_first(partial(selection.write, catalog.workspace.priors))


def _select(catalog: Catalog, ranks: Ranks) -> tuple[Selected, list[str]]:
    """Also gives the bodies of the priors that ran on the sample and are not used."""
    config, classes = catalog.config, catalog.split("train").classes
    required, tried = config.required_priors, tried_priors(config)
    if not tried:
        return Selected(required, required[0], "No optional prior is tried at this effort."), []
    splits = catalog.splits(["train", "val"])
    sizes = sample_sizes(len(classes))
    shards = {name: math.ceil(sizes[name] / split.shard_size) for name, split in splits.items()}
    labels = {n: each.labels(classes)[: shards[n] * each.shard_size] for n, each in splits.items()}
    if not make_folds(labels["train"], labels["val"], config.seed):
        return unrehearsed(required, tried), []
    names = [name for name in config.priors if name in (*required, *tried)]
    inference = Inference(catalog, ranks, {name: load_for_features(config, name) for name in names})
    for split in splits:
        inference.compute(split, names, shards[split])

    def read(name: str, split: str) -> torch.Tensor:
        chunks = inference.labelled(name, split, classes, shards[split])
        return torch.from_numpy(np.concatenate([chunk["features"] for chunk in chunks]))

    def compare() -> Selected:
        features = {name: {split: read(name, split) for split in splits} for name in names}
        return select(features, labels, required, config.seed)

    selected = ranks.on_first(compare)
    return selected, [inference.parts[name].body for name in names if name not in selected.priors]

"""With few images, fit on all of them and calibrate on all of them, by cross-fitting.

Each image is scored by a detector that was fitted without its fold, and those scores set the
threshold of the detector that is fitted on everything (cross-conformal p-values; Vovk, 2015).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from pvit.combination import Combination
from pvit.fitting.fitter import Fitter
from pvit.fitting.rows import Rows, SplitRows
from pvit.fitting.threshold import POOLED_SPLITS
from pvit.outputs import Outputs
from pvit.terms import Choice

MAX_IMAGES = 600
FOLDS = 10
# A head was fitted on `train` alone, so scores that read it would favour those images.
HEAD_FREE = ("kernel-ridge", "rmds-shrunk", "knn-mean")


def may_pool(rows: Rows) -> bool:
    """Whether the images are few, and as new to the priors as any others."""
    if not rows.calibration_is_cut or any(rows.networks[name].own_head for name in rows.priors):
        return False
    return sum(len(rows.splits[split].labels) for split in POOLED_SPLITS) <= MAX_IMAGES


def fit_and_score(
    fitter: Fitter, choice: Choice, splits: Sequence[str], seed: int
) -> tuple[Combination, dict[str, np.ndarray]]:
    """The chosen detector, and its scores of these splits; if pooled, also of POOLED_SPLITS."""
    scores: dict[str, np.ndarray] = {}
    if choice.pooled:
        fitter, scores = _cross_fit(fitter, choice, seed)
    detector, known = fitter.combination(choice.terms, choice.rare), fitter.rows.splits
    for split in splits:
        if split in known and not len(known[split].labels):
            scores[split] = np.empty(0)
        elif split not in scores:
            scores[split] = fitter.combined_scores(detector, split)
    return detector, scores


def _cross_fit(fitter: Fitter, choice: Choice, seed: int) -> tuple[Fitter, dict[str, np.ndarray]]:
    """A fitter whose `train` is the whole pool, and each pooled split's out-of-fold scores."""
    rows = fitter.rows
    parts = [rows.splits[split] for split in POOLED_SPLITS]
    starts = np.cumsum([0, *(len(part.labels) for part in parts)])
    labels = np.concatenate([part.labels for part in parts])
    firsts = np.concatenate([at + p.firsts for at, p in zip(starts, parts, strict=False)])
    pool = {
        name: Outputs.concatenate(b for s in POOLED_SPLITS for b in rows.networks[name].outputs[s])
        for name in choice.networks
    }

    def trained_on(chosen: np.ndarray) -> Fitter:
        """The other rows become `val`."""
        counted = np.flatnonzero((firsts == np.arange(len(labels)))[chosen])
        mask, networks = torch.from_numpy(chosen), {}
        for name, outputs in pool.items():
            own = {**rows.networks[name].outputs, "train": [outputs[mask]], "val": [outputs[~mask]]}
            networks[name] = rows.networks[name]._replace(outputs=own)
        splits = {**rows.splits, "train": SplitRows(labels[chosen], counted)}
        changed = replace(rows, splits=splits, networks=networks)
        return Fitter(changed, fitter.device, fitter.bank_size, fitter.root)

    # Deal the groups out class by class, so that each fold has the same mix.
    groups = np.random.default_rng(seed).permutation(np.unique(firsts))
    fold_of = np.empty(len(labels), int)
    fold_of[groups[np.argsort(labels[groups], kind="stable")]] = np.arange(len(groups)) % FOLDS
    folds, scores = fold_of[firsts], np.empty(len(labels))
    for fold in np.unique(folds):
        without = trained_on(folds != fold)
        detector = without.combination(choice.terms, choice.rare)
        scores[folds == fold] = without.combined_scores(detector, "val")
    by_split = dict(zip(POOLED_SPLITS, np.split(scores, starts[1:-1]), strict=True))
    return trained_on(np.ones(len(labels), bool)), by_split

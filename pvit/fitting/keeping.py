"""Pick the training and calibration rows whose features a bundle keeps."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np
import torch

from pvit.bundle.format import Threshold
from pvit.bundle.rows import (
    MAX_CALIBRATION_ROWS,
    MAX_KNOWN_ROWS,
    FeatureRows,
    Kept,
    balanced,
    row_limit,
)
from pvit.fitting.rows import Rows
from pvit.outputs import Outputs, take_rows
from pvit.terms import Choice


def keep_rows(
    rows: Rows,
    choice: Choice,
    threshold: Threshold,
    scores: Mapping[str, np.ndarray],
    names: Sequence[str] = (),
) -> Kept:
    """`scores` are of whole splits, and `names` of the whole of `train`."""
    width = sum(rows.networks[name].head.weight.shape[1] for name in choice.networks)

    def read(split: str, wanted: np.ndarray) -> tuple[dict[str, torch.Tensor], Outputs]:
        outputs = {n: take_rows(rows.networks[n].outputs[split], wanted) for n in choice.networks}
        return {n: each.features.float() for n, each in outputs.items()}, outputs[choice.classifier]

    labels, counted, _ = rows.splits["train"]
    counted = np.sort(counted) if len(counted) else np.arange(len(labels))
    sample = counted[balanced(labels[counted], row_limit(MAX_KNOWN_ROWS, width))]
    features, outputs = read("train", sample)
    shown = [names[row] if len(names) else f"image {row}" for row in sample]
    known = FeatureRows(features, outputs.arrays()["labels"].long(), shown)

    def scored(split: str, wanted: np.ndarray) -> FeatureRows:
        features, outputs = read(split, wanted := np.sort(wanted))
        own = torch.from_numpy(scores[split][wanted])
        return FeatureRows(features, outputs.logits.argmax(dim=1), scores=own)

    drawn = np.random.default_rng(0).permutation(threshold.rows)
    calibration = scored(threshold.split, drawn[: row_limit(MAX_CALIBRATION_ROWS, width)])
    if choice.pooled and threshold.split == "calibration":
        # `train` set the threshold too, but `scan` and `teach` fit on its rows.
        val = scored("val", rows.splits["val"].counted)
        calibration = FeatureRows.concatenate([calibration, val])
    same_source = threshold.split == "calibration" and not rows.val_was_seen
    return Kept(known, calibration, known.take(np.empty(0, int)), same_source)


def relative_names(paths: Sequence[str], sources: Sequence[str] = ()) -> list[str]:
    """Each path relative to its source folder, so that a bundle tells nothing of the machine.

    Other absolute paths lose the folder that they share, or else all but their last two parts.
    """
    roots = [PurePath(source) for source in sources]
    names = [
        next((path.relative_to(root) for root in roots if path.is_relative_to(root)), path)
        for path in map(PurePath, paths)
    ]
    outside = {name.parent for name in names if _is_outside(name)}
    alike = len({folder.anchor for folder in outside}) == 1
    shared = len(PurePath(os.path.commonpath(list(outside))).parts) if alike else 0
    return [
        "/".join(name.parts[shared if shared > 1 else max(len(name.parts) - 2, 1) :])
        if _is_outside(name)
        else name.as_posix()
        for name in names
    ]


def _is_outside(name: PurePath) -> bool:
    return bool(name.anchor) or name.parts[:1] == ("..",)

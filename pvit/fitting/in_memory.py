"""Splits and `Rows` for images or embeddings that are in memory, as `pack` would cut them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvit.fitting.cut import Known, cut
from pvit.fitting.heads import collect, fit_head
from pvit.fitting.rows import SplitRows
from pvit.fitting.splits import Splitter
from pvit.outputs import Head, Outputs

BATCH_ROWS = 256


class Part(NamedTuple):
    """One split."""

    members: np.ndarray
    """Positions among all the images, in the split's order."""
    counted: np.ndarray
    """Positions among `members`: one of each group."""
    copies: Sequence[Sequence[int]] = ()
    """Positions among `members`, for each group of several."""

    def rows(self, labels: np.ndarray) -> SplitRows:
        return SplitRows(labels[self.members], self.counted, self.copies)


def cut_parts(
    known: Sequence[Known], groups: np.ndarray, blank: np.ndarray, splitter: Splitter
) -> dict[str, Part]:
    """`known` is in shuffled order. A split that the splitter has no share for is empty."""
    result = cut(known, groups, blank, splitter)
    splits = np.array([result.splits[group] for group in result.groups])
    parts = {}
    for name in ("train", "val", "calibration", "test"):
        members = np.flatnonzero((splits == name) & ~result.repeats)
        rows: dict[int, list[int]] = {}
        for row, group in enumerate(result.groups[members].tolist()):
            rows.setdefault(group, []).append(row)
        firsts = np.array([own[0] for own in rows.values()], int)
        parts[name] = Part(members, firsts, [own for own in rows.values() if len(own) > 1])
    return parts


def head_for(features: Tensor, labels: np.ndarray, parts: dict[str, Part], classes: int) -> Head:
    train, val = (
        collect([{"features": features[rows].numpy(), "labels": labels[rows]}], classes)
        for rows in (parts["train"].members, parts["val"].members)
    )
    return fit_head(train, val, classes)


def outputs_by_split(
    features: Tensor, head: Head, labels: np.ndarray, parts: dict[str, Part]
) -> dict[str, list[Outputs]]:
    def batch(rows: np.ndarray) -> Outputs:
        return Outputs(head(features[rows]), features[rows], labels=torch.from_numpy(labels[rows]))

    return {
        name: [batch(rows[start : start + BATCH_ROWS]) for start in range(0, len(rows), BATCH_ROWS)]
        for name, (rows, *_) in parts.items()
    }

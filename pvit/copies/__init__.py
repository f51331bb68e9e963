"""Find the images that are copies of each other, or show one scene, from their pixels.

Matching keypoints propose pairs, aligning the pixels confirms them, and confirmed pairs are joined
into groups. No network is used, so the groups are the same for every prior.
"""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pvit.copies.alignment import Match
from pvit.copies.search import COMPARED, components, find_pairs
from pvit.copies.sketchbook import Sketches, open_sketchbook

log = logging.getLogger(__name__)

# A large group is taken for the view of a fixed camera if it holds nearly all of one class, or a
# good part of several.
FIXED_VIEW_IMAGES, FIXED_VIEW_SHARE, SHARED_VIEW_SHARE = 16, 0.9, 0.2


def find_copies(
    images: Iterable[Any], labels: Sequence[Any], workers: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, a number that it shares with its copies alone; and whether it is blank.

    `labels` are the images' classes. A temporary file takes 11 kB an image.
    """
    names = [str(row) for row in range(len(labels))]
    with tempfile.TemporaryDirectory() as folder, open_sketchbook(Path(folder, "sketches")) as book:
        book.fill(zip(names, images, strict=True), len(names), workers)
        return group_sketches(Sketches(book, names), labels, workers)


def group_sketches(
    sketches: Sketches, labels: Sequence[Any], workers: int | None = None, later: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """What `find_copies` gives. The images' order changes no pair.

    The last `later` images are searched for among all, after the others were searched alone. So
    a new `test` does not repeat the search among the training images.
    """
    summary = sketches.summary()
    # Of images with the same thumbnail, one that is too small has no keypoints.
    order = np.lexsort((summary["count"] == 0, summary["digest"]))

    def distinct_among(rows: np.ndarray) -> np.ndarray:
        return rows[np.unique(summary["digest"][rows], return_index=True)[1]]

    first, distinct = distinct_among(order[order < len(order) - later]), distinct_among(order)
    digests, blank = summary["digest"][distinct], summary["blank"]
    everyone, found = np.ones(len(first), bool), np.empty(0, COMPARED)
    found = find_pairs("first", sketches.take(first), summary[first], everyone, found, workers)
    if (new := ~np.isin(digests, summary["digest"][first])).any():
        found = find_pairs("later", sketches.take(distinct), summary[distinct], new, found, workers)
    same_pixels = digests.searchsorted(summary["digest"])
    blanks = np.unique(same_pixels[blank])
    pairs = np.concatenate([digests.searchsorted(found["pair"]), np.c_[blanks[:-1], blanks[1:]]])
    matches = np.append(found["match"], np.full(len(blanks[1:]), Match.MOSTLY))
    classes = np.unique([str(labels[row]) for row in distinct], return_inverse=True)[1]
    groups = _without_fixed_views(pairs, matches, classes)[same_pixels]
    # Where a whole class is of plain colours, those are no placeholders and form no group.
    return groups, blank & (len(set(groups[blank])) == 1)


def merge_groups(groups: np.ndarray, names: Sequence[str | None]) -> np.ndarray:
    """The groups, joined further wherever images have the same name. None joins nothing."""
    first: dict[str, int] = {}
    pairs = [(first.setdefault(n, g), g) for n, g in zip(names, groups, strict=True) if n]
    return components(len(groups), np.array(pairs, int).reshape(-1, 2))[groups]


def _without_fixed_views(pairs: np.ndarray, matches: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Groups from the pairs. Under a fixed camera, only images that match everywhere are joined.

    Different objects before one background differ somewhere. Neighbouring frames do not, so a
    video that fills its class still stays whole.
    """
    groups = components(len(classes), pairs)
    (group, label), sizes = np.unique([groups, classes], axis=1, return_counts=True)
    shares = sizes / np.bincount(classes)[label]
    in_classes = np.bincount(group[shares > SHARED_VIEW_SHARE], minlength=len(classes))
    is_view = (shares > FIXED_VIEW_SHARE) | (in_classes[group] > 1)
    in_view = np.isin(groups, group[is_view & (np.bincount(groups)[group] >= FIXED_VIEW_IMAGES)])
    kept = (matches == Match.EVERYWHERE) | ~in_view[pairs[:, 0]]
    apart = components(len(classes), pairs[kept])
    if apart.max() > groups.max():
        log.info(
            f"{in_view.sum():,} images share a view, as from a fixed camera. Those that differ "
            "anywhere count as different images."
        )
    return apart

"""Find the images that are copies of each other, or show one scene, from their pixels.

Matching keypoints propose pairs, aligning the pixels confirms them, and confirmed pairs are joined
into groups. No network is used, so the groups are the same for every prior.
"""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pvit.copies.alignment import Match, compare
from pvit.copies.candidates import KeypointIndex
from pvit.copies.sketches import SIDE, Sketches, sketch
from pvit.images import decode
from pvit.prefetch import batched, prefetch
from pvit.progress import progress

log = logging.getLogger(__name__)

MAX_ROUNDS = 6
# A large group is taken for the view of a fixed camera if it holds nearly all of one class, or a
# good part of several.
FIXED_VIEW_IMAGES, FIXED_VIEW_SHARE, SHARED_VIEW_SHARE = 16, 0.9, 0.2


def find_copies(
    images: Iterable[Any],
    labels: Sequence[Any],
    workers: int | None = None,
    scratch: Path | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, a number that it shares with its copies alone; and whether it is blank.

    `labels` are the images' classes. A temporary file in `scratch` takes 11 kB an image.
    """
    with tempfile.TemporaryFile(dir=scratch) as file:
        sketches = Sketches(file)
        batches = batched(images, 32, lambda one: len(one) if isinstance(one, bytes) else 0, 2**20)
        made = chain.from_iterable(prefetch(_sketch_all, batches, workers))
        for record in progress("Looking for copies", made, len(labels)):
            sketches.append(record)
        digests, blank = sketches.column("digest"), sketches.column("blank")
        _, distinct, same_pixels = np.unique(digests, return_index=True, return_inverse=True)
        pairs, matches = _confirmed_pairs(sketches, same_pixels, workers)
    blanks = np.flatnonzero(blank)
    pairs = np.concatenate([pairs, np.stack([blanks[:-1], blanks[1:]], axis=1)])
    matches = np.append(matches, np.full(len(blanks[1:]), Match.MOSTLY))
    classes = np.unique([str(labels[row]) for row in distinct], return_inverse=True)[1]
    groups = _without_fixed_views(same_pixels[pairs], matches, classes)[same_pixels]
    # Where a whole class is of plain colours, those are no placeholders and form no group.
    return groups, blank & (len(set(groups[blank])) == 1)


def merge_groups(groups: np.ndarray, names: Sequence[str | None]) -> np.ndarray:
    """The groups, joined further wherever images have the same name. None joins nothing."""
    first: dict[str, int] = {}
    pairs = [(first.setdefault(n, g), g) for n, g in zip(names, groups, strict=True) if n]
    return _components(len(groups), np.array(pairs, int).reshape(-1, 2))[groups]


def _sketch_all(images: list[Any]) -> list[np.ndarray]:
    return [sketch(decode(image, SIDE)) for image in images]


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _confirmed_pairs(
    sketches: Sketches, same_pixels: np.ndarray, workers: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows (P, 2) that show one scene, and how well each matches.

    A frame's nearest keypoints lie in the frames next to it. So the groups that grew search again,
    outside themselves, until a whole video is one group.
    """

    def measure(some: np.ndarray) -> list[Match]:
        return [compare(sketches[first], sketches[second]) for first, second in some]

    index, groups, asking = KeypointIndex(sketches), same_pixels, np.ones(len(sketches), bool)
    pairs, matches = np.empty((0, 2), int), np.empty(0, int)
    for number in range(MAX_ROUNDS):
        proposed = index.pairs(groups, asking, seed=number)
        parts = prefetch(measure, np.split(proposed, range(64, len(proposed), 64)), workers)
        shown = progress("Comparing", chain.from_iterable(parts), len(proposed), "pairs")
        found = np.fromiter(shown, int)
        if not len(new := proposed[found > Match.NONE]):
            break
        pairs, matches = np.concatenate([pairs, new]), np.append(matches, found[found > Match.NONE])
        groups = _components(len(sketches), same_pixels[pairs])[same_pixels]
        asking = np.isin(groups, groups[new])
    return pairs, matches


def _without_fixed_views(pairs: np.ndarray, matches: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Groups from the pairs. Under a fixed camera, only images that match everywhere are joined.

    Different objects before one background differ somewhere. Neighbouring frames do not, so a
    video that fills its class still stays whole.
    """
    groups = _components(len(classes), pairs)
    (group, label), sizes = np.unique([groups, classes], axis=1, return_counts=True)
    shares = sizes / np.bincount(classes)[label]
    in_classes = np.bincount(group[shares > SHARED_VIEW_SHARE], minlength=len(classes))
    is_view = (shares > FIXED_VIEW_SHARE) | (in_classes[group] > 1)
    in_view = np.isin(groups, group[is_view & (np.bincount(groups)[group] >= FIXED_VIEW_IMAGES)])
    kept = (matches == Match.EVERYWHERE) | ~in_view[pairs[:, 0]]
    apart = _components(len(classes), pairs[kept])
    if apart.max() > groups.max():
        log.info(
            f"{in_view.sum():,} images share a view, as from a fixed camera. Those that differ "
            "anywhere count as different images."
        )
    return apart

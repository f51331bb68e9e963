"""Pairs of images that share similar keypoints, found in time N log N."""

from collections.abc import Iterator

import numpy as np

from pvit.copies.sketchbook import Sketches
from pvit.copies.sketches import KEYPOINTS, MIRRORED

WIDTH = 32
TREES = 5
LEAF_SIZE = 512
PAIRS_PER_IMAGE = 3
MIN_SHARED_KEYPOINTS = 2

_FIRST_HALF = np.flatnonzero(np.arange(128) < MIRRORED)


class KeypointIndex:
    """Every keypoint as WIDTH bytes that stay the same when its image is turned or mirrored."""

    def __init__(self, sketches: Sketches, counts: np.ndarray) -> None:
        """`counts` are the numbers of the sketches' keypoints."""
        spread = np.linspace(0, len(sketches) - 1, min(len(sketches), 500), dtype=int)
        sample = np.concatenate([_invariant(_used(np.array([sketches[n]]))) for n in spread])
        mean = sample.sum(axis=0) / max(len(sample), 1)
        axes = np.linalg.eigh((sample - mean).T @ (sample - mean))[1][:, -WIDTH:]
        self.owners = np.repeat(np.arange(len(sketches), dtype=np.int32), counts)
        self.codes = np.empty((len(self.owners), WIDTH), np.int8)
        start = 0
        for block in sketches.blocks():
            reduced = (_invariant(_used(block)) - mean) @ axes
            reduced *= 127 / np.linalg.norm(reduced, axis=1, keepdims=True).clip(1e-9)
            self.codes[start : start + len(reduced)] = reduced.round()
            start += len(reduced)

    def pairs(self, groups: np.ndarray, asking: np.ndarray, seed: int) -> np.ndarray:
        """(P, 2): for each `asking` image, those of other `groups` that share most keypoints.

        Each keypoint votes for the image that holds its nearest keypoint.
        """
        random = np.random.default_rng(seed)
        nearest = np.full(len(self.codes), -1, np.int32)
        best = np.zeros(len(self.codes), np.float32)
        for leaf in (leaf for _ in range(TREES) for leaf in self._leaves(random)):
            owners, codes = self.owners[leaf], self.codes[leaf].astype(np.float32)
            rows, members = np.flatnonzero(asking[owners]), groups[owners]
            products = codes[rows] @ codes.T
            products[members[rows, None] == members] = 0
            found = products.argmax(axis=1)
            values = products[np.arange(len(rows)), found]
            better = values > best[leaf[rows]]
            best[leaf[rows[better]]] = values[better]
            nearest[leaf[rows[better]]] = owners[found[better]]
        voted = nearest >= 0
        keys = self.owners[voted].astype(np.int64) * len(groups) + nearest[voted]
        keys, votes = np.unique(keys, return_counts=True)
        keys, votes = (column[votes >= MIN_SHARED_KEYPOINTS] for column in (keys, votes))
        first, second = np.divmod(keys[np.lexsort((-votes, keys // len(groups)))], len(groups))
        place = np.arange(len(first)) - np.searchsorted(first, first)
        pairs = np.stack([first, second], axis=1)[place < PAIRS_PER_IMAGE]
        return np.unique(np.sort(pairs, axis=1), axis=0)

    def _leaves(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        """Halve the keypoints along random directions. Near ones mostly end in the same leaf."""
        waiting = [np.arange(len(self.codes), dtype=np.int32)] if len(self.codes) else []
        while waiting:
            rows = waiting.pop()
            if len(rows) <= LEAF_SIZE:
                yield rows
                continue
            one, other = self.codes[rows[random.integers(len(rows), size=2)]].astype(np.float32)
            parts = np.split(rows, range(2**16, len(rows), 2**16))
            heights = np.concatenate([self.codes[part] @ (one - other) for part in parts])
            waiting += np.array_split(rows[heights.argpartition(len(rows) // 2)], 2)


def _used(block: np.ndarray) -> np.ndarray:
    return block["descriptors"][np.arange(KEYPOINTS) < block["count"][:, None]]


def _invariant(descriptors: np.ndarray) -> np.ndarray:
    """The sums and the absolute differences of the entries that a mirror swaps."""
    roots = np.sqrt(descriptors, dtype=np.float32)
    own, mirrored = roots[:, _FIRST_HALF], roots[:, MIRRORED[_FIRST_HALF]]
    return np.concatenate([own + mirrored, np.abs(own - mirrored)], axis=1)

"""The folds of a rehearsal, in which some known classes are held out to play unknown ones."""

from typing import NamedTuple

import numpy as np

MIN_CLASSES = 4
# A third of the classes is held out at a time, until this many have had their turn.
HELD_CLASSES = 6
# These bound the time and the memory.
MAX_CLASSES = 100
TRAIN_ROWS = 2000
VAL_ROWS = 600
UNKNOWN_ROWS = 300


class Fold(NamedTuple):
    kept: np.ndarray
    """The classes that stay known, in ascending order."""
    fit: np.ndarray
    """Their rows in `train`."""
    known: np.ndarray
    """Their rows in `val`."""
    unknown: np.ndarray
    """The held-out classes' rows in `train`."""

    @property
    def splits_and_rows(self) -> list[tuple[str, np.ndarray]]:
        return [("train", self.fit), ("val", self.known), ("train", self.unknown)]


def make_folds(train: np.ndarray, val: np.ndarray, seed: int) -> list[Fold]:
    """From the labels of the two splits, whose rows are in shuffled order. -1 skips a row.

    There are none if too few classes have enough images.
    """
    present = np.flatnonzero(np.bincount(train[train >= 0]) >= 2)
    classes = np.random.default_rng(seed).permutation(present)[:MAX_CLASSES]
    if len(classes) < MIN_CLASSES:
        return []
    train_rows, val_rows = _first(train, classes, TRAIN_ROWS), _first(val, classes, VAL_ROWS)
    folds: list[Fold] = []
    turns = 0
    for held in np.array_split(classes, 3):
        kept = np.setdiff1d(classes, held)
        known = val_rows[np.isin(val[val_rows], kept)]
        if turns < HELD_CLASSES and len(known) >= 2:
            fit = train_rows[np.isin(train[train_rows], kept)]
            unknown = np.intersect1d(train_rows, _first(train, held, UNKNOWN_ROWS))
            folds.append(Fold(kept, fit, known, unknown))
            turns += len(held)
    return folds


def _first(labels: np.ndarray, classes: np.ndarray, total: int) -> np.ndarray:
    """The first rows of each of the classes, with an equal share of `total` for each."""
    share = total // len(classes)
    return np.sort(np.concatenate([np.flatnonzero(labels == each)[:share] for each in classes]))

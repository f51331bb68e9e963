"""From labelled images to their groups and splits."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pvit.errors import PvitError
from pvit.fitting.splits import Splitter

if TYPE_CHECKING:
    from pvit.copies.sketchbook import Sketchbook

log = logging.getLogger(__name__)


class Known(NamedTuple):
    """What grouping needs to know of an image besides its pixels."""

    digest: str
    label: str | None
    group: str | None
    """The patient, video or lot, if the user names one."""


class Cut(NamedTuple):
    groups: np.ndarray
    """Each image's group."""
    splits: dict[int, str]
    """Each group's split."""
    repeats: np.ndarray
    """Whether each image has the bytes and the class of an earlier one, and so is not used."""


def shuffle_key(seed: int, digest: str) -> bytes:
    """Sorting by this shuffles images in a way that depends only on the seed and their bytes."""
    return hashlib.sha256(f"{seed}:{digest}".encode()).digest()[:16]


def group_images(
    known: Sequence[Known], images: Iterable[Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's group, and whether it is blank. Near-copies are found if `images` are given."""
    from pvit.copies import find_copies

    labels = [each.label for each in known]
    return _with_names(known, None if images is None else find_copies(images, labels))


def group_sketched(
    known: Sequence[Known], book: "Sketchbook | None", workers: int | None, later: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """`group_images` for images that are in a sketchbook. `later` is as in `group_sketches`."""
    from pvit.copies import group_sketches
    from pvit.copies.sketchbook import Sketches

    if book is None:
        return _with_names(known, None)
    sketches = Sketches(book, [each.digest for each in known])
    return _with_names(known, group_sketches(sketches, [k.label for k in known], workers, later))


def _with_names(
    known: Sequence[Known], copies: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Join the groups of copies further, by the images' digests and listed groups."""
    from pvit.copies import merge_groups

    groups, blank = copies or (np.arange(len(known)), np.zeros(len(known), bool))
    groups = merge_groups(groups, [each.digest for each in known])
    return merge_groups(groups, [each.group for each in known]), blank


def new_rows(groups: np.ndarray, training: np.ndarray, seed: int) -> np.ndarray:
    """One random row of each of the `groups` that is not among the `training` images' groups."""
    new = np.random.default_rng(seed).permutation(np.flatnonzero(~np.isin(groups, training)))
    return np.sort(new[np.unique(groups[new], return_index=True)[1]])


def cut(known: Sequence[Known], groups: np.ndarray, blank: np.ndarray, splitter: Splitter) -> Cut:
    """Split images that are in shuffled order, with identical ones next to each other.

    Blank placeholders, and files that lie in several classes, never leave `train`.
    """
    train_only, repeats = blank.copy(), np.zeros(len(known), bool)
    for _, run in groupby(range(len(known)), lambda row: known[row].digest):
        rows = list(run)
        firsts = {known[row].label: row for row in reversed(rows)}
        repeats[rows] = [firsts[known[row].label] != row for row in rows]
        train_only[rows] |= len(firsts) > 1
    # A group takes the place of the member with the least digest. Its earliest member's place
    # would favour large groups.
    place: dict[int, int] = {}
    for row in sorted(range(len(known)), key=lambda row: known[row].digest):
        place.setdefault(groups[row], row)
    groups = np.array([place[group] for group in groups])
    labels = [str(each.label) for each, repeat in zip(known, repeats, strict=True) if not repeat]
    try:
        splits = splitter.assign(groups[~repeats], labels, train_only[~repeats])
    except PvitError as error:
        if len(place) == len(known):
            raise
        advice = (
            "Images with one name in the `group` column count once"
            if any(each.group for each in known)
            else "Unless you turn `find_copies` off, copies and frames of one scene count once"
        )
        raise PvitError(
            f"{error}\n{advice}, so these {len(known):,} images count as {len(place):,}."
        ) from None
    sizes = Counter(splits.values())
    if sizes["train"] < sizes["calibration"] and 3 * sizes["train"] < len(splits):
        log.warning(
            f"The threshold takes {sizes['calibration']:,} of {len(splits):,} different images, "
            f"which leaves {sizes['train']:,} to learn from. The rate will hold, but few unknown "
            "images will be caught. Add images, or raise the false-alarm rate."
        )
    return Cut(groups, splits, repeats)

"""Lay one thumbnail over another, and measure how much of their fine detail differs."""

from enum import IntEnum

import cv2
import numpy as np

from pvit.copies.sketches import MIRRORED, SIDE

MIN_MATCHES = 4
MIN_OVERLAP = 0.4
MAX_ZOOM = 2.0
MAX_TOLERANCE = 0.5
TOLERANCE_PER_MATCH = 0.08
MAX_LOCAL_DIFFERENCE = 0.1

_REFINE = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)


class Match(IntEnum):
    NONE = 0
    MOSTLY = 1
    """The scene is the same, and some part of it differs."""
    EVERYWHERE = 2


def compare(first: np.void, second: np.void) -> Match:
    """Align two sketches. They show one scene if `1 − correlation of their detail` is small.

    Simple shapes, such as two handwritten digits, align well by chance. So the tolerance shrinks
    with fewer matching keypoints and with less detail.
    """
    trials = [(*_match(first, second, flip), flip) for flip in (False, True)]
    matches, transform, flip = max(trials, key=lambda trial: trial[0])
    if matches < MIN_MATCHES:
        return Match.NONE
    fixed, moving = _detail(first["grey"]), _detail(second["grey"][:, :: -1 if flip else 1])
    if _correlation(fixed, *_moved(moving, transform)) < 0.2:
        return Match.NONE
    try:
        transform = cv2.findTransformECC(fixed, moving, transform, cv2.MOTION_AFFINE, _REFINE)[1]
    except cv2.error:  # It did not converge.
        return Match.NONE
    moved, shared = _moved(moving, transform)
    detail = float(np.square(fixed).mean() * np.square(moving).mean())
    tolerance = min(MAX_TOLERANCE, TOLERANCE_PER_MATCH * matches * detail)
    if 1 - _correlation(fixed, moved, shared) >= tolerance:
        return Match.NONE
    # The detail near an image's edge depends on what was cut off.
    inner = cv2.erode(shared.astype("u1"), np.ones((9, 9)), borderValue=0)
    local = cv2.GaussianBlur(np.square(fixed - moved) * inner, (0, 0), 3)
    return Match.EVERYWHERE if local.max() < MAX_LOCAL_DIFFERENCE else Match.MOSTLY


def _match(first: np.void, second: np.void, flip: bool) -> tuple[int, np.ndarray]:
    """The most keypoints that one shift, turn and zoom carries onto their matches; and that map."""
    ours, theirs = (np.sqrt(s["descriptors"][: s["count"]], dtype="f") for s in (first, second))
    sources, targets = first["points"][: len(ours)], second["points"][: len(theirs)]
    if flip:
        theirs, targets = theirs[:, MIRRORED], targets * (-1, 1) + (SIDE - 1, 0)
    closeness = 2 * ours @ theirs.T - np.square(theirs).sum(1) - np.square(ours).sum(1)[:, None]
    partner = closeness.argmax(axis=1)
    mutual = closeness.argmax(axis=0)[partner] == np.arange(len(ours))
    if mutual.sum() < MIN_MATCHES:
        return 0, np.empty(0)
    sources, targets = sources[mutual], targets[partner[mutual]].astype("f")
    transform, agree = cv2.estimateAffinePartial2D(
        sources, targets, ransacReprojThreshold=2.5, maxIters=100, refineIters=1
    )
    if transform is None or not 1 / MAX_ZOOM < np.hypot(*transform[0, :2]) < MAX_ZOOM:
        return 0, np.empty(0)
    # SIFT gives a point twice where it has two directions.
    return len(set(sources[agree[:, 0] > 0, 0].tolist())), transform.astype("f")


def _detail(grey: np.ndarray) -> np.ndarray:
    """Fine structure at an even contrast, so that one strong outline cannot decide."""
    pixels = grey.astype("f")
    fine = cv2.GaussianBlur(pixels, (0, 0), 0.8) - cv2.GaussianBlur(pixels, (0, 0), 2)
    return fine / np.sqrt(cv2.GaussianBlur(fine * fine, (0, 0), 3) + 4)


def _moved(layer: np.ndarray, transform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The layer over the other image, and the mask of where the two overlap."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    moved, inside = (
        cv2.warpAffine(each, transform, (SIDE, SIDE), flags=flags)
        for each in (layer, np.ones_like(layer))
    )
    return moved, inside > 0.99


def _correlation(fixed: np.ndarray, moved: np.ndarray, shared: np.ndarray) -> float:
    if shared.mean() < MIN_OVERLAP:
        return 0.0
    ours, theirs = fixed[shared], moved[shared]
    return float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs) + 1e-9))

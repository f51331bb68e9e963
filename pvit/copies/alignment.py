"""Lay one thumbnail over another, and measure how much of their fine detail differs."""

import math

import cv2
import numpy as np

from pvit.copies.sketches import MIRRORED, SIDE

MIN_MATCHES = 4
MIN_OVERLAP = 0.4
MAX_ZOOM = 2.0
MAX_TOLERANCE = 0.5
TOLERANCE_PER_MATCH = 0.08

_REFINE = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)


def distance(first: np.void, second: np.void) -> float:
    """How much two sketches differ once they are aligned. Below 1, they show the same scene.

    It is `(1 − correlation of their detail) / tolerance`. Simple shapes, such as two handwritten
    digits, align well by chance, so the tolerance shrinks with fewer matches and less detail.
    """
    trials = [(*_match(first, second, flip), flip) for flip in (False, True)]
    matches, transform, flip = max(trials, key=lambda trial: trial[0])
    if matches < MIN_MATCHES:
        return math.inf
    fixed, moving = _detail(first["grey"]), _detail(second["grey"][:, :: -1 if flip else 1])
    if _correlation(fixed, moving, transform) < 0.2:
        return math.inf
    try:
        transform = cv2.findTransformECC(fixed, moving, transform, cv2.MOTION_AFFINE, _REFINE)[1]
    except cv2.error:  # It did not converge.
        return math.inf
    detail = float(np.square(fixed).mean() * np.square(moving).mean())
    tolerance = min(MAX_TOLERANCE, TOLERANCE_PER_MATCH * matches * detail)
    return (1 - _correlation(fixed, moving, transform)) / tolerance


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


def _correlation(fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray) -> float:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    moved, inside = (
        cv2.warpAffine(layer, transform, (SIDE, SIDE), flags=flags)
        for layer in (moving, np.ones_like(moving))
    )
    if (shared := inside > 0.99).mean() < MIN_OVERLAP:
        return 0.0
    ours, theirs = fixed[shared], moved[shared]
    return float(ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs) + 1e-9))

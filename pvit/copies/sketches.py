"""What is kept of an image in order to find its copies: a grey thumbnail and its SIFT keypoints."""

import hashlib

import cv2
import numpy as np
from PIL import Image

SIDE = 80
KEYPOINTS = 32
# Smaller images hold too little detail to tell a copy from a look-alike.
MIN_SIDE = 16
# In grey levels. Below this, an image is blank.
MIN_DEVIATION = 1.5

SKETCH = np.dtype(
    [
        ("digest", np.uint64),  # Of the pixels, so it is the same for any lossless encoding
        ("blank", np.bool_),
        ("count", np.uint8),
        ("points", np.float32, (KEYPOINTS, 2)),
        ("descriptors", np.uint8, (KEYPOINTS, 128)),
        ("grey", np.uint8, (SIDE, SIDE)),
    ]
)

# A SIFT descriptor is 4 × 4 cells of 8 directions. A mirror reverses its rows and its directions.
MIRRORED = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


def sketch(image: Image.Image) -> np.ndarray:
    """One record of SKETCH for an RGB image. It is squashed, so that resizing changes nothing."""
    record = np.zeros((), SKETCH)
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    record["digest"] = int.from_bytes(hashlib.sha256(small.tobytes()).digest()[:8])
    if min(image.size) < MIN_SIDE:
        return record
    grey = np.asarray(small.convert("L"))
    record["blank"] = grey.std() < MIN_DEVIATION
    if record["blank"]:
        return record
    record["grey"] = cv2.normalize(grey, grey.copy(), 0, 255, cv2.NORM_MINMAX)
    finder = cv2.SIFT.create(KEYPOINTS, 3, 0.01, 10, 1.6, cv2.CV_8U, True)
    points, descriptors = finder.detectAndCompute(record["grey"], None)
    record["count"] = count = min(len(points), KEYPOINTS)
    if count:
        record["points"][:count] = [point.pt for point in points[:count]]
        record["descriptors"][:count] = descriptors[:count]
    return record

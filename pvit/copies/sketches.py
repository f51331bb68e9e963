"""What is kept of an image in order to find its copies: a grey thumbnail and its SIFT keypoints."""

import hashlib
import threading
from collections.abc import Iterator
from typing import BinaryIO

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


class Sketches:
    """A list of sketches in a file, so that they take no memory. Threads may read it at once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock, self._count = file, threading.Lock(), 0

    def __len__(self) -> int:
        return self._count

    def append(self, record: np.ndarray) -> None:
        self._file.seek(self._count * SKETCH.itemsize)
        self._file.write(record.tobytes())
        self._count += 1

    def __getitem__(self, number: int) -> np.void:
        return self._read(number, 1)[0]

    def blocks(self, size: int = 256) -> Iterator[np.ndarray]:
        return (self._read(start, size) for start in range(0, self._count, size))

    def column(self, name: str) -> np.ndarray:
        """One field of every sketch. A view of it would keep its whole block in memory."""
        return np.concatenate([block[name].copy() for block in self.blocks()])

    def _read(self, start: int, count: int) -> np.ndarray:
        with self._lock:
            self._file.seek(int(start) * SKETCH.itemsize)
            return np.frombuffer(self._file.read(count * SKETCH.itemsize), SKETCH)

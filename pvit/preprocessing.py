"""From a decoded image to the uint8 pixels that a network takes."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from pvit.images import decode

# JPEGs are decoded at a reduced size, but never below this. Being the same for nearly all
# networks, it lets them share one decoding.
MIN_DECODED_SIDE = 448


class Preprocessing(BaseModel):
    """Resize to `resize`, then keep the central `size` square. The network normalises."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int = Field(ge=1, le=4096)
    resize: int = Field(ge=1)
    squash: bool = False
    """Whether both sides become `resize`, and not only the shorter one."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def decoded_side(self) -> int:
        return max(MIN_DECODED_SIDE, self.resize)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """(size, size, 3) uint8. Only the crop is resized, so a thin strip costs no memory."""
        spans = []
        for side in image.size:
            resized = self.resize if self.squash else int(self.resize * side / min(image.size))
            start = round((resized - self.size) / 2)
            spans.append((start * side / resized, (start + self.size) * side / resized))
        (left, right), (top, bottom) = spans
        method = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.size, self.size), method, (left, top, right, bottom)))


def prepare(image: Any, wanted: Iterable[Preprocessing]) -> dict[Preprocessing, np.ndarray]:
    """One image's pixels for each of several networks, decoded once where they allow it."""
    distinct = set(wanted)
    decoded = {side: decode(image, side) for side in {each.decoded_side for each in distinct}}
    return {each: each(decoded[each.decoded_side]) for each in distinct}

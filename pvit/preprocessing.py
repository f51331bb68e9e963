"""From a decoded image to the uint8 pixels that a network takes."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, PrivateAttr

from pvit.images import UnreadableImage, decode
from pvit.manifest import Record
from pvit.versioning import Added

# JPEGs are decoded at a reduced size, but never below this. Being the same for nearly all
# networks, it lets them share one decoding.
MIN_DECODED_SIDE = 448
MAX_RESIZED_PIXELS = 2**24
PADDING = (128, 128, 128)

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Frame = Literal["own", "crop", "squash", "pad"]
# How a network that we fit or train sees all of an image. Chosen by `benchmarks.framing`.
WHOLE_FRAME: Frame = "squash"


class Preprocessing(Record):
    """Resize to `resize`, then keep the central `size` square. The network normalises."""

    size: int = Field(ge=1, le=4096)
    resize: int = Field(ge=1)
    squash: bool = False
    """Whether both sides become `resize`, and not only the shorter one."""
    pad: Annotated[bool, Added(was=False)] = False
    """Whether the longer side becomes `size`, with grey on both sides of the shorter one."""
    interpolation: Interpolation
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    bgr: Annotated[bool, Added(was=False)] = False
    """Whether the network reverses the channels after normalising. Its input is RGB either way."""
    exact: Annotated[bool, Added(was=False)] = False
    """Whether the pixels equal those of a user's transform bit for bit. That rules out the quicker
    ways: decoding a large JPEG at a reduced size, and resizing only the crop."""
    transform_mode: Annotated[Literal["RGB", "L"] | None, Added(was=None)] = None
    """Set if only the user's own function can make the pixels: the mode of its PIL images."""
    transform_shape: Annotated[tuple[int, int, int] | None, Added(was=None)] = None
    """The (C, H, W) that this function gives."""

    _transform: Callable[[Image.Image], Any] | None = PrivateAttr(default=None)

    def __deepcopy__(self, memo: Any = None) -> Self:
        """It never changes, and a copy of its transform would make it unequal to itself."""
        return self

    def with_transform(self, transform: Callable[[Image.Image], Any]) -> Self:
        bound = self.model_copy()
        bound._transform = transform
        return bound

    def __str__(self) -> str:
        how = "padded" if self.pad else "squashed" if self.squash else "shorter side resized"
        crop = (
            ""
            if self.resize == self.size and (self.pad or self.squash)
            else (f", centre crop of {self.size} px")
        )
        mean, std = ([round(value, 4) for value in each] for each in (self.mean, self.std))
        return f"{how} to {self.resize} px{crop}, {self.interpolation}, mean {mean}, std {std}"

    def framed(self, frame: Frame) -> Self:
        """The same with another way to make an image square. `squash` and `pad` crop nothing."""
        if frame == "own":
            return self
        resize = self.resize if frame == "crop" else self.size
        return self.model_copy(
            update={"resize": resize, "squash": frame == "squash", "pad": frame == "pad"}
        )

    @property
    def decoded_side(self) -> int | None:
        return None if self.exact else max(MIN_DECODED_SIDE, self.resize)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """(size, size, 3) uint8; from a user's own function, its (H, W, C) float32."""
        if self._transform:
            return self._transformed(image, self._transform)
        method = Image.Resampling[self.interpolation.upper()]
        if self.pad:
            width, height = (max(1, round(self.size * n / max(image.size))) for n in image.size)
            square = Image.new("RGB", (self.size, self.size), PADDING)
            corner = (self.size - width) // 2, (self.size - height) // 2
            square.paste(image.resize((width, height), method), corner)
            return np.asarray(square)
        width, height = (
            self.resize if self.squash else int(self.resize * side / min(image.size))
            for side in image.size
        )
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        crop = (left, top, left + self.size, top + self.size)
        if self.exact and width * height <= MAX_RESIZED_PIXELS:
            return np.asarray(image.resize((width, height), method).crop(crop))
        # Only the crop is resized, so a thin strip costs no memory.
        sides = zip(crop, image.size * 2, (width, height) * 2, strict=True)
        box: Any = tuple(edge * side / resized for edge, side, resized in sides)
        return np.asarray(image.resize((self.size, self.size), method, box))

    def _transformed(
        self, image: Image.Image, transform: Callable[[Image.Image], Any]
    ) -> np.ndarray:
        try:
            pixels = np.asarray(transform(image.convert(self.transform_mode)), np.float32)
        except Exception as error:  # The user's code may raise anything.
            raise UnreadableImage(f"your transform failed on it: {error!r}") from error
        if pixels.shape != self.transform_shape:
            raise UnreadableImage(
                f"your transform gives it the shape {pixels.shape}, not {self.transform_shape}"
            )
        return pixels.transpose(1, 2, 0)


Prepared = dict[Preprocessing, np.ndarray]


def prepare(image: Any, wanted: Iterable[Preprocessing]) -> Prepared:
    """One image's pixels for each of several networks, decoded once where they allow it."""
    distinct = set(wanted)
    decoded = {side: decode(image, side) for side in {each.decoded_side for each in distinct}}
    return {each: each(decoded[each.decoded_side]) for each in distinct}

"""The result for one image, and what explains it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from pvit.errors import PvitError

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

    from pvit.bundle.detecting import Bundle
    from pvit.bundle.explaining import Explanation
    from pvit.inputs import ImageLike

Verdict = Literal["known", "unknown", "error"]
Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Neighbour:
    """A training image that is near another image."""

    path: str
    """Within the training folder, unless that folder was given."""
    class_name: str
    cosine: float


@dataclass(frozen=True, eq=False)
class HeatMap:
    values: "np.ndarray"
    """(rows, columns) over the network's input. Higher means less like the training images."""
    picture: "Image.Image"
    """The values drawn over that input."""
    from_images: bool
    """Whether patches were compared with those of training images. If not, the values are a
    rougher estimate from the features that the bundle holds."""


class _Linked:
    """Keeps the bundle in a slot, and so out of `vars`, `asdict`, comparisons and pickles."""

    __slots__ = ("_bundle",)
    _bundle: "Bundle"

    def linked(self, bundle: "Bundle") -> Self:
        """This result, which now knows the bundle that gave it."""
        object.__setattr__(self, "_bundle", bundle)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class Detection(_Linked):
    """The result for one image. With the verdict `error`, it has a cause and no figures."""

    path: str | None
    """The image's file, if it came from one."""
    verdict: Verdict
    class_name: str | None = None
    """The likeliest of the known classes, also for an unknown image."""
    score: float | None = None
    """Higher means more like the known images."""
    p_value: float | None = None
    """About the share of known images that score this low, or lower."""
    error: str | None = None
    confidence: float | None = None
    """The probability that `class_name` is right, if the image is of a known class. None from a
    bundle of one class, or of format version 1."""
    group: int | None = None
    """From `scan`, for an unknown image: the number of its kind. The largest group is 1."""

    def nearest(
        self, count: int = 3, train: Folders = (), image: "ImageLike | None" = None
    ) -> list[Neighbour]:
        """The nearest of the training images whose features the bundle holds, nearest first.

        `train` is the folder of training images, or several. A result keeps no pixels, so one
        that has no `path` needs its `image` again.
        """
        if count < 1:
            raise PvitError(f"The number of nearest images must be at least 1, not {count}.")
        return self._explain(image, train, count).neighbours

    def heat_map(self, train: Folders = (), image: "ImageLike | None" = None) -> HeatMap:
        """Which patches are least like the nearest training images. It is sharper with `train`."""
        if (found := self._explain(image, train).heat_map()) is None:
            raise PvitError("The bundle's network has no patches or feature map for a heat map.")
        return found

    def _explain(self, image: Any, train: Folders, *count: int) -> "Explanation":
        from pvit.bundle.explaining import Explainer, Training
        from pvit.images import UnreadableImage

        if self.verdict == "error":
            raise PvitError(f"There is nothing to explain for an image with an error: {self.error}")
        if not hasattr(self, "_bundle"):
            raise PvitError("A copied or unpickled result has no bundle. Detect the image again.")
        if image is None and self.path is None:
            raise PvitError("This result came from no file. Give its image again, as `image=`.")
        explainer = Explainer(self._bundle, Training.of(self._bundle, train))
        try:
            return next(explainer.explain([self.path if image is None else image], *count))
        except UnreadableImage as error:
            name = repr(self.path) if image is None else "the image"
            raise PvitError(f"Cannot read {name}: {error}.") from None

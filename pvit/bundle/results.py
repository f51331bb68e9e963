"""The result for one image."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle

Verdict = Literal["known", "unknown", "error"]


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

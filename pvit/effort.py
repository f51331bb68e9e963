"""The one setting that trades time for detection, and the priors that are tried at each level."""

from typing import Literal, NamedTuple

from pvit.errors import PvitError
from pvit.networks.source import DEFAULT_PRIOR

Level = Literal["low", "medium", "high"]
Effort = Literal["auto", Level]
LEVELS: tuple[Level, ...] = ("low", "medium", "high")


class Offer(NamedTuple):
    model: str
    try_at: Literal["medium", "high"] | None
    """The least effort at which it is tried on a sample. None: it is always used."""


# All are under the Apache 2.0 licence. Without a rehearsal, the first that is tried is taken.
DEFAULT_PRIORS = {
    "dinov2-s": Offer(DEFAULT_PRIOR, None),
    "dinov2-b": Offer("timm/vit_base_patch14_dinov2.lvd142m", "medium"),
    "vit-s-21k": Offer("timm/vit_small_patch16_224.augreg_in21k", "medium"),
    "dinov2-l": Offer("timm/vit_large_patch14_dinov2.lvd142m", "high"),
    "vit-b-21k": Offer("timm/vit_base_patch16_224.augreg_in21k", "high"),
}
OPTIONAL_ADVICE = "To do without it, set `effort` to low."


def level_of(effort: Effort, device_type: str) -> Level:
    if effort not in ("auto", *LEVELS):
        raise PvitError(f"The effort is auto, low, medium or high, not {effort!r}.")
    return effort if effort != "auto" else "high" if device_type == "cuda" else "medium"


def reaches(level: Level, least: Level) -> bool:
    return LEVELS.index(level) >= LEVELS.index(least)

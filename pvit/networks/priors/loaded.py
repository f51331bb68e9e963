"""What each library's loader gives, and what the loaders share."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from timm.data import ImageNetInfo
from torch import nn

from pvit.errors import PvitError
from pvit.networks.architectures import NoRandomInit
from pvit.networks.factories import Factories
from pvit.networks.probe import Transform
from pvit.networks.state import State


@dataclass
class Loaded:
    """A library's model, and what the library knows of it."""

    model: nn.Module
    architecture: str
    size: int
    """The input size that the model was built for."""
    style: dict[str, Any]
    """Its own preprocessing: the fields of `Preprocessing`, with `crop` in place of `resize`."""
    transform: Transform | None
    """The library's code for that preprocessing, which `style` is checked against."""
    arguments: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    has_head: bool = True
    head_is_trained: bool = True
    factories: Factories = field(default_factory=dict)


def wordnet_ids(subset: str = "imagenet-1k") -> list[str]:
    return list(ImageNetInfo(subset).label_names())


def unknown_name(library: str, name: str, known: list[str]) -> PvitError:
    nearest = difflib.get_close_matches(name, known, 1, cutoff=0)[0]
    return PvitError(f"{library} has no model {name!r}; did you mean {nearest!r}?")


def count_classes(make: Callable[[int], nn.Module], state: State) -> int:
    """The size of the head in `state`: see which tensor follows the number of classes."""
    marker = 7919
    with NoRandomInit():
        probe = make(marker).state_dict()
    keys = [key for key, value in probe.items() if value.shape[:1] == (marker,) and key in state]
    return len(state[keys[-1]]) if keys else 0

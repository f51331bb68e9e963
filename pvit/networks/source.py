"""A prior's LIBRARY/NAME, taken apart. Reading it needs no torch."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

DEFAULT_PRIOR = "timm/vit_small_patch14_dinov2.lvd142m"
LIBRARIES = ("timm", "torchvision", "transformers", "factory")


class Source(NamedTuple):
    library: str
    name: str
    """The model's name. For a factory, its file or module."""
    function: str = ""
    """A factory's function."""

    @classmethod
    def parse(cls, text: str) -> Self:
        library, _, name = text.partition("/")
        if library != "factory" or ":" not in name:
            return cls(library, name)
        where, _, function = name.rpartition(":")
        return cls(library, where, function)

    @property
    def model(self) -> str:
        """All that follows the library."""
        return f"{self.name}:{self.function}" if self.function else self.name

    def __str__(self) -> str:
        return f"{self.library}/{self.model}"

    def local(self, locate: Callable[[str], Path]) -> Path | None:
        """The user's file or folder that it names, if any. `locate` resolves a relative path."""
        is_file = self.library == "factory" and self.name.endswith(".py")
        is_folder = self.library == "transformers" and locate(self.name).is_dir()
        return locate(self.name) if is_file or is_folder else None

    def is_users(self, locate: Callable[[str], Path]) -> bool:
        """Whether the model is the user's own code or folder, and not a published one."""
        return self.library == "factory" or self.local(locate) is not None


def parse_prior(text: str) -> tuple[str, str, str]:
    """The name, the LIBRARY/MODEL and the weights, if any, of [NAME=]LIBRARY/MODEL[@WEIGHTS].

    A bare name is timm's, and OWNER/REPO is transformers'.
    """
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    model, _, weights = (named[2] if named else text).partition("@")
    source = Source.parse(model)
    if source.library not in LIBRARIES:
        source = Source("transformers" if "/" in model else "timm", model)
    model, last = str(source), re.split(r"[/:]", source.model.rstrip("/"))[-1]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", last.partition(".")[0]).strip("-_")
    name = named[1] if named else "dinov2-s" if model == DEFAULT_PRIOR else name or "prior"
    return name, model, weights

"""A prior's LIBRARY/NAME, taken apart. Reading it needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self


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

"""Several sources, read one after another as if they were one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pvit.errors import PvitError
from stores.sources.base import Item, Source


class Several:
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts

    def items(self) -> Iterator[Item]:
        for part in self.parts:
            item = None
            for item in part.items():
                yield item
            if item is None:
                raise PvitError(f"{part.at.shown} holds no images, and at least 1 is needed.")

    def census(self) -> Counter[str | None] | None:
        total: Counter[str | None] = Counter()
        for part in self.parts:
            if (counts := part.census()) is None:
                return None
            total.update(counts)  # Adding would drop the empty classes.
        return total

    def files(self) -> Iterator[Path]:
        return (path for part in self.parts for path in part.files())

"""Run a bundle over files, folders, archives, shards and lists. It needs no workspace."""

import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pvit.calibration import excess_p_value
from pvit.errors import PvitError
from pvit.names import as_text
from stores.sources import Item, Location, PassedOver, open_source

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle, Detection

# Alarms that known images would raise less often than this are called an excess.
EXCESS_LEVEL = 0.01


@dataclass
class Tally:
    """The verdicts so far, and what they say of the images as a whole."""

    rate: float
    calibration_images: int
    verdicts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    """For each source that was empty, or broke off before its end, why."""
    passed_over: PassedOver = field(default_factory=PassedOver)

    def summary(self) -> list[str]:
        known, unknown, errors = (self.verdicts[each] for each in ("known", "unknown", "error"))
        judged, total = known + unknown, self.verdicts.total()
        counts = (
            f"{total:,} image{'s' * (total != 1)}: {known:,} known, {unknown:,} unknown, "
            f"{errors:,} with an error."
        )
        if self.passed_over.count:
            counts += f" Passed over {self.passed_over}."
        if not unknown:
            return [counts]
        chance = excess_p_value(unknown, judged, self.rate, self.calibration_images)
        shown = f"p = {chance:.2g}" if chance >= 1e-4 else "p < 0.0001"
        return [
            counts,
            f"That is {'more' if chance < EXCESS_LEVEL else 'no more'} than a false-alarm rate of "
            f"{100 * self.rate:g}% explains: {100 * unknown / judged:.1f}% are unknown ({shown}).",
        ]


def check_paths(paths: Sequence[str]) -> None:
    """A misspelt path should end the command before any long work."""
    for path in paths:
        try:
            os.stat(path)  # noqa: PTH116 - Path would take empty text for the current folder.
        except OSError as error:
            raise PvitError(f"Cannot read {path!r}: {error.strerror}.") from None


def run(
    bundle: "Bundle", paths: Sequence[str], tally: Tally, batch_size: int | None = None
) -> Iterator[tuple["Detection", bytes]]:
    """Each image's result and bytes, in order and in bounded memory. `tally` counts along."""
    waiting: deque[Item] = deque()

    def images() -> Iterator[bytes]:
        for path in paths:
            for item in _items(path, tally):
                waiting.append(item)
                yield item.data

    for result in bundle.stream(images(), tally.rate, batch_size):
        item = waiting.popleft()
        tally.verdicts[result.verdict] += 1
        yield replace(result, path=item.path, error=item.error or result.error), item.data


def _items(path: str, tally: Tally) -> Iterator[Item]:
    """A source that breaks off ends in an item with the cause, and the other sources go on."""
    empty, faults = True, tally.faults
    try:
        for item in open_source(Location(Path(path), path, passed_over=tally.passed_over)).items():
            empty = False
            yield item
    except PvitError as error:
        faults.append(as_text(str(error)))
        yield Item(path, None, b"", faults[-1])
    else:
        if empty:
            faults.append(f"{as_text(path)} holds no images.")

"""Run a bundle over files, folders, archives, shards and lists. It needs no workspace."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pvit.bundle.marks import image_digest
from pvit.calibration import excess_p_value
from pvit.errors import PvitError
from pvit.names import as_text
from pvit.progress import progress
from stores.sources import Item, Location, PassedOver, open_source

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle
    from pvit.bundle.results import Detection
    from pvit.bundle.scanning import Scan

# Alarms that known images would raise less often than this are called an excess.
EXCESS_LEVEL = 0.01
GROUPS_NAMED = 10


class Seen(NamedTuple):
    """What is kept of an image while it waits for its result."""

    path: str
    error: str | None
    digest: str


class Outcome(NamedTuple):
    result: "Detection"
    digest: str
    """As the marks give it; empty if it was not asked for."""
    rank: float
    """Lower comes first: its place in its group, or else its score."""


@dataclass
class Tally:
    """The verdicts so far, and what they say of the images as a whole."""

    rate: float | None = None
    """The false-alarm rate, if each image was judged by itself."""
    calibration_images: int = 0
    verdicts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    """For each source that was empty, or broke off before its end, why."""
    passed_over: PassedOver = field(default_factory=PassedOver)
    findings: list[str] = field(default_factory=list)
    """What a scan says of the batch."""

    def summary(self) -> list[str]:
        known, unknown, errors = (self.verdicts[each] for each in ("known", "unknown", "error"))
        judged, total = known + unknown, self.verdicts.total()
        counts = (
            f"{total:,} image{'s' * (total != 1)}: {known:,} known, {unknown:,} unknown, "
            f"{errors:,} with an error."
        )
        if self.passed_over.count:
            counts += f" Passed over {self.passed_over}."
        if not (unknown and self.rate):
            return [counts, *self.findings]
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
    bundle: "Bundle",
    paths: Sequence[str],
    tally: Tally,
    batch_size: int | None = None,
    digests: bool = False,
) -> Iterator[Outcome]:
    """Each image judged by itself, in order and in bounded memory. `tally` counts along."""
    waiting: deque[Seen] = deque()
    images = _images(read_items(paths, tally), waiting, digests)
    for result in bundle.stream(images, tally.rate, batch_size):
        yield _outcome(result, waiting.popleft(), result.score or 0, tally)


def scan(
    bundle: "Bundle",
    paths: Sequence[str],
    tally: Tally,
    batch_size: int | None = None,
    digests: bool = False,
    false_alarm_rate: float | None = None,
    false_discovery_rate: float | None = None,
) -> list[Outcome]:
    """The images judged together, in order."""
    waiting: deque[Seen] = deque()
    images = _images(progress("scan", read_items(paths, tally)), waiting, digests)
    found = bundle.scan(images, false_alarm_rate, false_discovery_rate, batch_size)
    tally.findings = _findings(found)
    places = {id(each): place for group in found.groups for place, each in enumerate(group)}
    return [
        _outcome(each, waiting.popleft(), places.get(id(each), each.score or 0), tally)
        for each in found
    ]


def read_items(paths: Sequence[str], tally: Tally) -> Iterator[Item]:
    return (item for path in paths for item in _items(path, tally))


def _images(items: Iterable[Item], waiting: deque[Seen], digests: bool) -> Iterator[bytes]:
    for item in items:
        waiting.append(Seen(item.path, item.error, image_digest(item.data) if digests else ""))
        yield item.data


def _outcome(result: "Detection", seen: Seen, rank: float, tally: Tally) -> Outcome:
    tally.verdicts[result.verdict] += 1
    named = replace(result, path=seen.path, error=seen.error or result.error)
    return Outcome(named, seen.digest, rank)


def _findings(found: "Scan") -> list[str]:
    if all(each.verdict == "error" for each in found):
        return []
    lines = [f"Estimated share of unknown images, flagged or not: {found.unknown_share}."]
    if sizes := [f"{len(group):,}" for group in found.groups]:
        named = ", ".join(sizes[:GROUPS_NAMED]) + ", ..." * (len(sizes) > GROUPS_NAMED)
        lines.append(f"Groups of like images among the flagged: {len(sizes):,} (sizes {named}).")
    return lines + found.notes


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

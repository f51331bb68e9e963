"""`Bundle.scan`: from a batch of images to results, groups and notes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import torch

from pvit.bundle.batch import Judged, Scanner, Share, discovery_level, unknown_share
from pvit.bundle.kinds import find_kinds
from pvit.bundle.results import Detection
from pvit.calibration import p_values
from pvit.errors import PvitError

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle

REMEDY = "run `calibrate` on a random sample of known images from the new source."
DRIFT = (
    "The known classes have shifted together, as after a change of camera or light. So each image "
    f"was judged by itself, and the false-alarm rate may not hold. To restore it, {REMEDY}"
)
MOSTLY_UNKNOWN = (
    "Most of this batch is unlike the known images. If it should be known, and the camera or the "
    f"light has changed, {REMEDY}"
)


@dataclass(frozen=True, repr=False)
class Scan(Sequence[Detection]):
    """One result for each image, in their order, and what the batch shows as a whole."""

    results: list[Detection]
    groups: list[list[Detection]]
    """The kinds among the unknown images: the largest first, each with its most typical image
    first. An unknown image that is like too few others is in none."""
    unknown_share: Share
    """Of the images that could be read, whether they were flagged or not."""
    drift: bool
    """Whether the known classes themselves seem to have changed."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.results)

    @overload
    def __getitem__(self, index: int) -> Detection: ...

    @overload
    def __getitem__(self, index: slice) -> list[Detection]: ...

    def __getitem__(self, index: int | slice) -> Detection | list[Detection]:
        return self.results[index]

    def __repr__(self) -> str:
        flagged = sum(each.verdict == "unknown" for each in self)
        return (
            f"Scan({len(self):,} images; {flagged:,} flagged, with {len(self.groups):,} groups; "
            f"{self.unknown_share} unknown{'; drift' if self.drift else ''})"
        )


def check_rates(false_alarm_rate: float | None, false_discovery_rate: float | None) -> None:
    if false_discovery_rate is None:
        return
    if false_alarm_rate is not None:
        raise PvitError("Give a false-alarm rate or a false discovery rate, but not both.")
    if not 0 < false_discovery_rate < 1:
        raise PvitError(
            "The false discovery rate must lie between 0 and 1, such as 0.1, "
            f"not {false_discovery_rate}."
        )


@torch.inference_mode()
def scan(
    bundle: "Bundle",
    images: Any,
    false_alarm_rate: float | None,
    false_discovery_rate: float | None,
    batch_size: int | None,
) -> Scan:
    check_rates(false_alarm_rate, false_discovery_rate)
    rate = bundle.rate(false_alarm_rate)
    kept = bundle.require_rows("scan")
    scanner = Scanner(kept, bundle.lessons, rate=rate)
    results: list[Detection] = []

    def parts() -> Iterator[Judged]:
        for detections, rows in bundle.read(images, rate, batch_size):
            results.extend(detections)
            yield from [scanner.judge(rows)] if rows else []

    count = len(scanner.calibration.scores)
    if (batch := Judged.join(parts())) is None:
        note = "No image could be read." if results else "There are no images."
        return Scan(results, [], unknown_share(torch.empty(0), count), False, [note])
    scores, p, drift = scanner.score(batch)
    # Scores that stay as they were can also be ranked among calibration images that have no rows.
    if len(kept.calibration) < len(bundle.calibration) and scores.equal(batch.scores):
        p, count = p_values(bundle.calibration, scores), len(bundle.calibration)
    flagged = p <= (discovery_level(p, false_discovery_rate) if false_discovery_rate else rate)
    positions = flagged.nonzero()[:, 0]
    kinds = [positions[kind].tolist() for kind in find_kinds(batch.rows[flagged], scanner.known)]
    numbers = {row: number for number, kind in enumerate(kinds, 1) for row in kind}
    places = [place for place, each in enumerate(results) if each.verdict != "error"]
    figures = zip(places, scores.tolist(), p.tolist(), flagged.tolist(), strict=True)
    for row, (place, score, p_value, is_flagged) in enumerate(figures):
        results[place] = replace(
            results[place],
            verdict="unknown" if is_flagged else "known",
            score=score,
            p_value=p_value,
            group=numbers.get(row),
        ).linked(bundle)
    share = unknown_share(p, count)
    notes = [DRIFT] if drift else [MOSTLY_UNKNOWN] if share.low > 0.6 else []
    if scanner.wanted:
        notes.append(
            "Each image was judged by itself, since the bundle holds the features of only "
            f"{len(kept.calibration):,} calibration images. To judge a batch together, run "
            f"`calibrate` on at least {scanner.wanted:,}."
        )
    if false_discovery_rate and not flagged.any():
        notes += _too_few(len(p), count, false_discovery_rate)
    groups = [[results[places[row]] for row in kind] for kind in kinds]
    return Scan(results, groups, share, drift, notes)


def _too_few(images: int, calibration: int, rate: float) -> list[str]:
    """No p-value is below `1 / (n + 1)`, so it takes many at once to pass Benjamini-Hochberg."""
    least = math.ceil(images / (rate * (calibration + 1)))
    if least == 1:
        return []
    reach = (
        "nothing can be flagged"
        if least > images
        else f"fewer than {least:,} unknown images cannot be found"
    )
    return [
        f"{calibration:,} calibration images are too few for this batch: at a false discovery "
        f"rate of {100 * rate:g}%, {reach}. Use a higher rate, or `calibrate` on more images."
    ]

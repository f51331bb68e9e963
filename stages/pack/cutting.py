"""Give each training image its split, and record the groups that were found."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pvit.calibration import needed
from pvit.fitting.cut import Cut, Known, cut, group_sketched
from stages.common.splits import splitter
from stages.config import Config
from stages.pack.intake import Row, Spool
from stores.shards import GROUPS, Group, SourceManifest

if TYPE_CHECKING:
    from pvit.copies.sketchbook import Sketchbook


def suits_rate(manifest: SourceManifest, config: Config) -> bool:
    """Whether `calibration` is large enough for the rate, and not enlarged for an earlier one."""
    if not (counts := manifest.group_counts):
        return False
    most = splitter(config).sizes(sum(counts.values()), len(manifest.classes))["calibration"]
    return needed(config.bundle.false_alarm_rate) <= counts["calibration"] <= most


def cut_spool(spool: Spool, config: Config, book: "Sketchbook | None") -> Cut:
    """The groups and splits of the spool's images, in its shuffled order."""
    known = [Known(row.digest, row.label, row.group) for row in spool.shuffled()]
    groups, blank = group_sketched(known, book, config.runtime.workers)
    return cut(known, groups, blank, splitter(config))


def packed_rows(spool: Spool, result: Cut) -> Iterator[tuple[str, Row]]:
    """The split and the row of each image that goes into the shards."""
    for row, group, repeat in zip(spool.shuffled(), result.groups, result.repeats, strict=True):
        if not repeat:
            yield result.splits[group], row


def write_groups(spool: Spool, result: Cut, folder: Path) -> list[Group]:
    """List the groups of two or more images in the folder, largest first."""
    sizes, written = np.bincount(result.groups), Counter[str]()
    groups: dict[int, Group] = {}
    for row, number, repeat in zip(spool.shuffled(), result.groups, result.repeats, strict=True):
        split = result.splits[number]
        if sizes[number] > 1:
            group = groups.setdefault(number, Group(split=split, paths=[], rows=[], identical=[]))
            (group.identical if repeat else group.paths).append(row.path)
            group.rows.extend([] if repeat else [written[split]])
        written[split] += not repeat
    listed = sorted(groups.values(), key=lambda group: -group.size)
    (folder / GROUPS).write_bytes("".join(f"{g.model_dump_json()}\n" for g in listed).encode())
    return listed

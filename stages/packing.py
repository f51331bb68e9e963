"""Turn a stream of items into the shards of one source."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint, remove, replacing
from stages import class_names, splits
from stages.config import Config
from stages.intake import Row, Spool, screened, spooling
from stages.progress import progress
from stores.shards import UNREADABLE, ShardRecord, SourceManifest, SplitWriter
from stores.sources import Item
from stores.sources.csv_list import CsvList
from stores.sources.openood_list import OpenOodList

log = logging.getLogger(__name__)


def settings(config: Config, source: str) -> dict[str, Any]:
    """The settings that the shards of this source depend on."""
    paths = config.source_paths.get(source, [""])
    path = paths[0] if len(paths) == 1 else paths
    chosen: dict[str, Any] = {"path": path, "shard_size": config.data.shard_size}
    if config.data.class_depth != 1 and source in config.data.id:
        chosen["class_depth"] = config.data.class_depth
    if any(each.lower().endswith(CsvList.SUFFIXES + OpenOodList.SUFFIXES) for each in paths):
        chosen["root"] = config.data.root
    if source == "train":
        chosen |= {"seed": config.seed, "shares": splits.held_out_shares(config)}
    return chosen


def pack_items(
    items: Iterable[Item], config: Config, source: str, total: int | None = None
) -> None:
    """Replace the shards of `source` with these items. `total` is their number, if known."""
    scratch = config.workspace.work / "pack" / "scratch" / source
    remove(scratch)
    scratch.mkdir(parents=True)
    try:
        with (
            replacing(config.workspace.shards(source), scratch) as folder,
            spooling(scratch, config.seed) as spool,
        ):
            folder.mkdir()
            counts, unreadable = _take_in(items, spool, folder, config, source, total)
            classes = sorted(name for name, count in counts.items() if name is not None and count)
            if source == "train":
                class_names.check_classes(counts, config.sources.get(source, source))
                names, rows = ["train", *splits.held_out_shares(config)], _cut(spool, config)
            else:
                names, rows = [source], ((source, row) for row in spool.in_order())
            with progress(f"Writing {source}", rows, counts.total()) as bar:
                records = _write(bar, spool, folder, names, classes, config.data.shard_size)
            body: dict[str, Any] = {
                "settings": settings(config, source),
                "classes": classes,
                "unreadable": unreadable,
                "unreadable_digest": file_digest(folder / UNREADABLE),
            }
            digests = [record.digest for name in names for record in records[name]]
            manifest = SourceManifest(
                fingerprint=fingerprint(body, digests), splits=records, **body
            )
            manifest.write(folder)
    finally:
        remove(scratch)
    _report(manifest, config, source)


def _take_in(
    items: Iterable[Item],
    spool: Spool,
    folder: Path,
    config: Config,
    source: str,
    total: int | None,
) -> tuple[Counter[str | None], int]:
    """Spool the usable images and list the others. Returns the images by label, and the rest."""
    shown = config.sources.get(source, source)
    counts: Counter[str | None] = Counter()
    examples: list[str] = []
    unreadable = classless = 0
    checked = screened(items, config.runtime.workers)
    with (
        (folder / UNREADABLE).open("w", encoding="utf-8", newline="") as listing,
        progress(f"Reading {source}", checked, total) as bar,
    ):
        for item in bar:
            if source.startswith("ood-"):
                item = Item(item.path, None, item.data, item.error)
            error = item.error
            if error is None and source == "train" and item.label is None:
                error, classless = "has no class", classless + 1
            counts[item.label] += error is None
            if error is None:
                spool.add(item)
                continue
            entry = {"path": item.path, "error": error}
            listing.write(json.dumps(entry, ensure_ascii=False) + "\n")
            unreadable += 1
            if len(examples) < 3:
                examples.append(f"{item.path!r} ({error})")
            elif total and unreadable > max(1000, total * config.data.max_unreadable):
                break  # No later image can bring the share back under the limit.
    if not counts:
        raise PvitError(f"{shown} holds no images, and at least 1 is needed.")
    if classless and list(counts) == [None]:
        class_names.check_classes(counts, shown)
    seen = counts.total() + unreadable
    if unreadable / seen > config.data.max_unreadable or not counts.total():
        raise PvitError(
            f"{unreadable:,} of {seen:,} images read from {shown} are unreadable, and "
            f"data.max_unreadable allows {config.data.max_unreadable * 100:g}%.\n"
            f"For example: {'; '.join(examples)}."
        )
    return counts, unreadable


def _cut(spool: Spool, config: Config) -> Iterator[tuple[str, Row]]:
    """The split of each training image, in shuffled order. Identical images go together."""
    counts: Counter[str] = Counter()
    repeated = disputed = 0
    for copies in spool.shuffled():
        repeated += len(copies) - 1
        if (label := _agreed_label(copies)) is None:
            disputed += 1
        else:
            counts[label] += 1
    if repeated:
        log.warning(
            f"train: {repeated:,} images repeat another byte for byte; copies share a split."
        )
    if disputed:
        log.warning(f"train: {disputed:,} images are in several classes; they stay in `train`.")
    quotas = splits.plan(counts, config)
    for copies in spool.shuffled():
        split = "train"
        if (label := _agreed_label(copies)) is not None:
            split = next(quotas[label].elements(), "train")
            quotas[label][split] -= 1
        yield from ((split, row) for row in copies)


def _agreed_label(copies: list[Row]) -> str | None:
    return copies[0].label if all(row.label == copies[0].label for row in copies) else None


def _write(
    rows: Iterable[tuple[str, Row]],
    spool: Spool,
    folder: Path,
    names: list[str],
    classes: list[str],
    shard_size: int,
) -> dict[str, list[ShardRecord]]:
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(SplitWriter(folder, name, classes, shard_size))
            for name in names
        }
        for name, row in rows:
            writers[name].add(row.path, row.label, spool.read(row), row.digest)
    return {name: writer.records for name, writer in writers.items()}


def _report(manifest: SourceManifest, config: Config, source: str) -> None:
    folder = config.workspace.shards(source)
    text = f"{source}: packed {manifest.rows:,} images"
    if not source.startswith("ood-"):
        text += f" of {len(manifest.classes):,} classes" if manifest.classes else " without labels"
    if source == "train":
        sizes = (f"{name} {manifest.split(folder, name).rows:,}" for name in manifest.splits)
        text += f" ({', '.join(sizes)})"
    log.info(f"{text}.")
    if manifest.unreadable:
        listing = (folder / UNREADABLE).relative_to(config.workspace.root)
        log.warning(f"{source}: left out {manifest.unreadable:,} unreadable, listed in {listing}.")

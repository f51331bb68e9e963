"""Turn a stream of items into the shards of one source."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint, remove, replacing
from pvit.progress import progress
from stages.common import class_names
from stages.common.groups import describe, sketchbook
from stages.common.splits import pack_settings, splitter
from stages.config import Config
from stages.pack import cutting
from stages.pack.intake import Row, Spool, checked_items, spooling
from stores.digests import DigestSet, packed_digests, remember
from stores.shards import GROUPS, UNREADABLE, ShardRecord, SourceManifest, SplitWriter
from stores.sources import Item

log = logging.getLogger(__name__)


def pack_items(
    items: Iterable[Item], config: Config, source: str, total: int | None = None
) -> None:
    """Replace the shards of `source` with these items. `total` is their number, if known."""
    scratch = config.workspace.work / "pack" / "scratch" / source
    remove(scratch)
    scratch.mkdir(parents=True)
    is_searched = config.has_train and source in ("train", "test")
    if not config.data.find_copies and not config.has_overrides:
        remove(config.workspace.sketches)
    try:
        with (
            replacing(config.workspace.shards(source), scratch) as folder,
            spooling(scratch, config.seed) as spool,
            sketchbook(config) if is_searched else nullcontext() as book,
        ):
            folder.mkdir()
            checked = checked_items(items, config.workspace, book, config.runtime.workers)
            counts, unreadable = _read_images(checked, spool, folder, config, source, total)
            classes = sorted(name for name, count in counts.items() if name is not None and count)
            body: dict[str, Any] = {
                "settings": pack_settings(config, source),
                "classes": classes,
                "unreadable": unreadable,
                "unreadable_digest": file_digest(folder / UNREADABLE),
            }
            if source == "train":
                class_names.check_classes(counts, config.sources.get(source, source))
                cut = cutting.cut_spool(spool, config, book)
                log.info(f"train: {describe(cutting.write_groups(spool, cut, folder))}")
                body["group_counts"] = Counter(cut.splits.values())
                body["groups_digest"] = file_digest(folder / GROUPS)
                names = ["train", *splitter(config).shares]
                rows = cutting.packed_rows(spool, cut)
            else:
                names, rows = [source], ((source, row) for row in spool.in_order())
            with progress(f"Writing {source}", rows, counts.total()) as bar:
                records = _write(bar, spool, folder, names, classes, config.data.shard_size)
            digests = [record.digest for name in names for record in records[name]]
            manifest = SourceManifest(
                fingerprint=fingerprint(body, digests), splits=records, **body
            )
            manifest.write(folder)
            remember(config.workspace, config.workspace.shards(source))
            if book:  # The outgoing shards count too, since their images may be moving to `test`.
                folders = [folder, *map(config.workspace.shards, ("train", "test"))]
                book.keep_only(DigestSet(packed_digests(folders)))
    finally:
        remove(scratch)
    _report(manifest, config, source)


def _read_images(
    checked: Iterable[tuple[Item, str]],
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
    unreadable = 0
    with (
        (folder / UNREADABLE).open("w", encoding="utf-8", newline="") as listing,
        progress(f"Reading {source}", checked, total) as bar,
    ):
        for item, digest in bar:
            if source.startswith("ood-"):
                item = Item(item.path, None, item.data, item.error)
            error = item.error
            if error is None and source == "train" and item.label is None:
                error = "has no class"
            counts[item.label] += error is None
            if error is None:
                spool.add(item, digest)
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
    seen = counts.total() + unreadable
    if unreadable / seen > config.data.max_unreadable or not counts.total():
        raise PvitError(
            f"{unreadable:,} of {seen:,} images read from {shown} are unreadable, and "
            f"data.max_unreadable allows {config.data.max_unreadable * 100:g}%.\n"
            f"For example: {'; '.join(examples)}."
        )
    return counts, unreadable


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
            writers[name].add(spool.item(row), row.digest)
    return {name: writer.records for name, writer in writers.items()}


def _report(manifest: SourceManifest, config: Config, source: str) -> None:
    folder = config.workspace.shards(source)
    text = f"{source}: packed {manifest.rows:,} images"
    if not source.startswith("ood-"):
        count = len(manifest.classes)
        text += f" of {count:,} class{'es' * (count > 1)}" if count else " without labels"
    if source == "train":
        sizes = (f"{name} {manifest.split(folder, name).rows:,}" for name in manifest.splits)
        text += f" ({', '.join(sizes)})"
    log.info(f"{text}.")
    if manifest.unreadable:
        listing = (folder / UNREADABLE).relative_to(config.workspace.root)
        log.warning(f"{source}: left out {manifest.unreadable:,} unreadable, listed in {listing}.")

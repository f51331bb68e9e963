"""The `pack` stage: each source of images becomes shards, unless its shards are current."""

import hashlib
import logging
import os
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pvit.errors import PvitError
from pvit.files import fingerprint, remove, write_text
from pvit.manifest import StaleError
from pvit.names import KNOWN
from stages import fetch
from stages.common import class_names
from stages.common.groups import compare_test
from stages.common.splits import check_names, source_manifest, splitter
from stages.config import Config
from stages.pack import cutting
from stages.pack.writing import pack_items
from stores.digests import remember
from stores.shards import SourceManifest
from stores.sources import Location, PassedOver, Several, open_source

__all__ = ["locate", "open_images", "pack_items", "run"]

log = logging.getLogger(__name__)

CLASSES_SHOWN = 30


def run(config: Config, sources: Sequence[str] | None = None) -> None:
    """Pack the named sources. By default pack all. Remove those that are no longer listed."""
    if not config.sources:
        raise PvitError("No images are set. Give data.id.train or data.id.test in params.yaml.")
    names = list(config.sources if sources is None else sources)
    check_names("source", names, config.sources)
    for name in names:
        _fetch_if_missing(config, name)
    opened = {name: open_images(config, name) for name in names}
    for name, source in opened.items():
        _pack(config, name, source)
    if not config.has_overrides:
        for folder in config.workspace.packed_sources():
            if folder.name not in config.sources:
                remember(config.workspace, folder)
                remove(folder)
                remove(_stamp_file(config, folder.name))


def _fetch_if_missing(config: Config, name: str) -> None:
    for path in map(config.path, config.source_paths[name]):
        if path.stem in fetch.DATASETS and path == config.workspace.dataset(path.stem):
            fetch.run(config, [path.stem])


def locate(config: Config, name: str) -> list[Location]:
    """Where each path of the source `name` lies. They share one count of passed-over files."""
    workspace, shown_root = config.workspace, config.data.root
    own = (workspace.root, workspace.artifacts, workspace.results, workspace.dataset("any").parent)
    root = None if shown_root is None else config.path(shown_root)
    depth, passed_over = config.data.class_depth if name in config.data.id else 1, PassedOver()
    return [
        Location(config.path(shown), shown, root, shown_root, own, depth, passed_over)
        for shown in config.source_paths[name]
    ]


def open_images(config: Config, name: str) -> Several:
    return Several([open_source(location) for location in locate(config, name)])


def _pack(config: Config, name: str, source: Several) -> None:
    listing = _listing(source)
    manifest = _current(config, name, listing)
    suits_rate = manifest and (name != "train" or cutting.suits_rate(manifest, config))
    if manifest and suits_rate and _is_intact(manifest, config, name):
        log.info(f"{name}: the shards are current.")
        return
    other = _counterpart(config, name)
    for part in source.parts if name == "train" else ():
        class_names.check_not_an_export(part)
    census, items = source.census(), source.items()
    if name == "train" and _has_no_labels(source, census):
        log.info(f"train: no image has a label, so all get the class {KNOWN!r}.")
        census = census and Counter({KNOWN: census.total()})
        items = (replace(item, label=KNOWN) for item in items)
    if census:
        _check_early(census, other, config, name)
    pack_items(items, config, name, census.total() if census else None)
    manifest = source_manifest(config, name)
    if len(manifest.classes) > 1 and (name == "train" or not config.has_train):
        log.info(f"{name}: the classes are {class_names.listed(manifest.classes, CLASSES_SHOWN)}.")
    if (passed_over := source.parts[0].at.passed_over).count:
        log.info(f"{name}: passed over {passed_over}.")
    write_text(_stamp_file(config, name), fingerprint(listing, manifest.fingerprint))
    if other:
        train, test = (manifest, other) if name == "train" else (other, manifest)
        class_names.check_test_classes(train.classes, test.classes)
        _report_overlap(test, config)


def _has_no_labels(source: Several, census: Counter[str | None] | None) -> bool:
    """Without a census, the source is read as far as its first label."""
    labels = (item.label for item in source.items()) if census is None else census
    return census != Counter() and all(label is None for label in labels)


def _listing(source: Several) -> str:
    """A digest of the source's names, sizes and times, which shows a change without reading."""
    digest = hashlib.sha256()
    for path in source.files():
        try:
            status = path.stat()
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            state = oct(status.st_mode) if stat.S_ISDIR(status.st_mode) else state
        except (OSError, ValueError):
            state = "missing"
        digest.update(os.fsencode(f"{path}\0{state}\0"))
    return digest.hexdigest()


def _stamp_file(config: Config, name: str) -> Path:
    return config.workspace.work / "pack" / f"{name}.stamp"


def _current(config: Config, name: str, listing: str) -> SourceManifest | None:
    """The manifest, if it was made with these settings from the files as they are now."""
    try:
        manifest, stamp = source_manifest(config, name), _stamp_file(config, name).read_bytes()
    except (StaleError, FileNotFoundError):
        return None
    return manifest if stamp == fingerprint(listing, manifest.fingerprint).encode() else None


def _is_intact(manifest: SourceManifest, config: Config, name: str) -> bool:
    try:
        manifest.verify(config.workspace.shards(name))
    except StaleError as error:
        path, fault, _ = error.args
        log.warning(f"{name}: {path.name} {fault}; packing again.")
        return False
    return manifest.unreadable / (manifest.rows + manifest.unreadable) <= config.data.max_unreadable


def _counterpart(config: Config, name: str) -> SourceManifest | None:
    """The manifest of `test` for `train` and the reverse, if it is current.

    A stale one is compared with this one when its own turn comes.
    """
    other = {"train": "test", "test": "train"}.get(name)
    if other not in config.sources or not _stamp_file(config, other).exists():
        return None
    try:
        return _current(config, other, _listing(open_images(config, other)))
    except PvitError:
        return None


def _check_early(
    census: Counter[str | None], other: SourceManifest | None, config: Config, name: str
) -> None:
    """Raise the errors that the names of the files already show."""
    counts = {label: count for label, count in census.items() if label is not None and count}
    if name == "train":
        class_names.check_classes(census, config.sources[name])
        splitter(config).sizes(sum(counts.values()), len(counts))
        class_names.check_test_classes(counts, other.classes if other else [])
    elif other:
        class_names.check_test_classes(other.classes, counts)


def _report_overlap(test: SourceManifest, config: Config) -> None:
    try:
        counted, seen = compare_test(config)
    except StaleError:
        return  # Packing the damaged side repairs it, and reports then.
    if len(seen):
        log.warning(
            f"{len(seen):,} of the {test.rows:,} test images have a copy or their group among the "
            "training images. The threshold and its measured false-alarm rate leave them out."
        )
    if len(counted) < (new := test.rows - len(seen)):
        log.info(f"test: with each group counted once, {new:,} images count as {len(counted):,}.")

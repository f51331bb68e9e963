"""Which images of a split count: one of each group, and none that training has a copy of."""

import io
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pvit.files import fingerprint, replacing
from stages.config import Config
from stores.shards import REMEDY, Group, SourceManifest, Split

if TYPE_CHECKING:
    from pvit.copies.sketchbook import Sketchbook


class TestRows(NamedTuple):
    counted: np.ndarray
    """One row of each group that has no training image in it."""
    seen: np.ndarray
    """The rows that share a group with a training image."""


def sketchbook(config: Config) -> AbstractContextManager["Sketchbook | None"]:
    """The workspace's sketches and searches, if the settings ask for a search for copies."""
    if not config.data.find_copies:
        return nullcontext()
    from pvit.copies.sketchbook import open_sketchbook

    return open_sketchbook(config.workspace.sketches)


def training_manifest(config: Config) -> SourceManifest:
    return SourceManifest.read(config.workspace.shards("train"), REMEDY)


def training_groups(config: Config) -> list[Group]:
    return training_manifest(config).groups(config.workspace.shards("train"))


def counted_rows(config: Config, split: Split) -> np.ndarray:
    """One row of each group of a split. Rows that were cut are shuffled, so the first will do."""
    if config.splits[split.name] == "test":
        return compare_test(config).counted
    later = [row for rows in copies_in(config, split.name) for row in rows[1:]]
    return np.setdiff1d(np.arange(split.rows), later)


def copies_in(config: Config, split: str) -> list[list[int]]:
    """The rows of each group of training images that lies in the split."""
    return [list(group.rows) for group in training_groups(config) if group.split == split]


def compare_test(config: Config) -> TestRows:
    """Group a separate `test` with the training images. The result is kept in `.work`."""
    folders = [config.workspace.shards(source) for source in ("train", "test")]
    manifests = [SourceManifest.read(folder, REMEDY) for folder in folders]
    inputs = fingerprint([each.fingerprint for each in manifests])
    file = config.workspace.work / "pack" / "test-groups" / inputs
    if not file.is_file():
        pairs = zip(manifests, folders, strict=True)
        rows = _compare(config, [m.split(folder, n) for m, folder in pairs for n in m.splits])
        with replacing(file.parent) as new:
            new.mkdir()
            with (new / inputs).open("wb") as stream:
                np.savez(stream, *rows)
    return TestRows(*np.load(io.BytesIO(file.read_bytes())).values())


def _compare(config: Config, splits: list[Split]) -> TestRows:
    """The last of the splits is `test`."""
    from pvit.fitting.cut import Known, group_sketched, new_rows

    known = [
        Known(digest, split.classes[label] if label >= 0 else None, group)
        for split in splits
        for index in (shard.index() for shard in split.shards)
        for digest, label, group in zip(index.digests, index.labels, index.named(), strict=True)
    ]
    workers = config.runtime.workers
    with sketchbook(config) as book:
        if book and (lacking := sum(each.digest not in book for each in known)):
            indices = (shard.index() for split in splits for shard in split.shards)
            images = (
                (digest, index.read(row))
                for index in indices
                for row, digest in enumerate(index.digests)
                if digest not in book
            )
            book.fill(images, lacking, workers)
        groups, _ = group_sketched(known, book, workers, later=splits[-1].rows)
    training, test = np.split(groups, [len(groups) - splits[-1].rows])
    return TestRows(new_rows(test, training, config.seed), np.flatnonzero(np.isin(test, training)))


def describe(groups: list[Group]) -> str:
    if not groups:
        return "No image has a copy."
    images, identical = (sum(g.size for g in groups), sum(len(g.identical) for g in groups))
    once = f" {identical:,} identical files are packed only once." if identical else ""
    return (
        f"{images:,} images form {len(groups):,} group{'s' * (len(groups) > 1)} of copies or "
        f"related images; the largest has {groups[0].size:,}. Each group stays in one split, and "
        f"counts once.{once}"
    )

"""The one loop that runs networks over shards and into stores."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from pvit.errors import PvitError
from pvit.files import fingerprint, replacing
from pvit.hardware import Hardware
from pvit.manifest import StaleError
from pvit.networks.batches import Pixels, stack
from pvit.networks.network import Network
from pvit.networks.runner import Runner
from pvit.prefetch import batched, prefetch_batches
from pvit.preprocessing import Prepared, prepare
from pvit.progress import progress
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks
from stores.digests import DigestSet, as_array, digests_by_key
from stores.outputs import Chunk, Store, stores_below, write_store
from stores.parts import Parts
from stores.shards import ShardIndex

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Some rows of one shard, and the networks that have yet to see them."""

    split: str
    chunk: int
    names: tuple[str, ...]
    rows: np.ndarray


class Row(NamedTuple):
    job: Job
    shard: ShardIndex
    position: int
    prior_logits: np.ndarray | None


def _check_finite(name: str, values: np.ndarray, paths: Sequence[str] | np.ndarray) -> None:
    if len(broken := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise PvitError(f"The network {name} gave NaN or infinity for {paths[broken[0]]}.")


def _keys(catalog: Catalog, guide_store: Callable[[str], Store | None], split: str) -> list[str]:
    """For each shard, a fingerprint of all that goes into the networks."""
    keys = [shard.key for shard in catalog.split(split).shards]
    if store := guide_store(split):
        pairs = zip(keys, store.manifest.checksums["logits"], strict=True)
        return [fingerprint(*pair) for pair in pairs]
    return keys


class Inference:
    """Computes features a shard at a time, and later joins them with a head into stores.

    A prior runs only on the images for which no part and no store of its body has a row. With
    `guide`, the networks read that prior's stored logits, and only whole shards are reused.
    """

    def __init__(
        self,
        catalog: Catalog,
        ranks: Ranks,
        networks: Mapping[str, Network],
        guide: str | None = None,
    ) -> None:
        self.catalog, self.ranks, self.networks, self.guide = catalog, ranks, networks, guide
        self.runtime = runtime = catalog.config.runtime
        hardware = Hardware.choose(runtime.device, runtime.precision, runtime.backend)
        self.hardware = hardware
        root = catalog.workspace.parts / ("trained" if guide else "priors")
        self.parts = {
            name: Parts(root, network.body_fingerprint(), network.spec.width)
            for name, network in networks.items()
        }
        # None of these may refer to `self`: a cycle would keep the networks' copies in memory.
        self._runner = cache(lambda names: Runner({n: networks[n] for n in names}, hardware))
        self._digests = cache(lambda: digests_by_key(catalog.workspace))
        self.guide_store = cache(lambda split: catalog.store(guide, split) if guide else None)
        self.keys = cache(partial(_keys, catalog, self.guide_store))

    def _row_keys(self, split: str, chunk: int) -> np.ndarray:
        """For each row of a shard, a digest of all that goes into the networks."""
        shard, key = self.catalog.split(split).shards[chunk], self.keys(split)[chunk]
        if self.guide:
            return as_array([fingerprint(key, row) for row in range(shard.rows)])
        return as_array(shard.index().digests)

    def compute(self, split: str, names: Sequence[str], shards: int | None = None) -> None:
        """Compute these networks' missing features for a split, or its first `shards` shards."""
        jobs = self.ranks.on_first(lambda: self._plan(split, names, shards))
        mine = jobs[self.ranks.rank :: self.ranks.size]
        total = sum(len(job.rows) for job in mine)
        for together in {job.names for job in mine}:
            self._runner(together).expect(sum(len(j.rows) for j in mine if j.names == together))
        with progress(f"{', '.join(names)}: {split}", total=total) as bar:
            done: list[dict[str, torch.Tensor]] = []
            rows, workers = self._batches(mine), self.runtime.workers
            for batch, pixels, logits in prefetch_batches(self._load, rows, self._stack, workers):
                job, index, last, _ = batch[-1]
                outputs = self._runner(job.names)(pixels, logits)
                done.append({name: each.features for name, each in outputs.items()})
                bar.update(len(batch))
                if last == job.rows[-1]:
                    for name in job.names:
                        self._keep(name, job, index, torch.cat([each[name] for each in done]))
                    done = []
        self.ranks.barrier()

    def _plan(self, split: str, names: Sequence[str], shards: int | None) -> list[Job]:
        keys, workspace = self.keys(split)[:shards], self.catalog.workspace
        chunks = [self._row_keys(split, chunk) for chunk in range(len(keys))]
        wanted = DigestSet(chunks)
        known = dict(zip(keys, chunks, strict=True)) if self.guide else self._digests()
        stores = list(stores_below(workspace.predictions if self.guide else workspace.priors))
        for name in names:
            self.parts[name].salvage(stores, known, wanted)
        held = [self.parts[name].held() for name in names]
        jobs: list[Job] = []
        start = 0
        for chunk, digests in enumerate(chunks):
            is_first = wanted.places(digests) == start + np.arange(len(digests))
            lacking = zip(*((is_first & ~each.has(digests)).tolist() for each in held), strict=True)
            rows: dict[tuple[str, ...], list[int]] = {}
            for row, flags in enumerate(lacking):
                rows.setdefault(tuple(compress(names, flags)), []).append(row)
            jobs += [Job(split, chunk, some, np.array(rows[some])) for some in rows if some]
            start += len(digests)
        total = sum(shard.rows for shard in self.catalog.split(split).shards[:shards])
        if 0 < (left := sum(len(job.rows) for job in jobs)) < total:
            log.info("%s: %d of %d images are done.", split, total - left, total)
        return jobs

    def _batches(self, jobs: list[Job]) -> Iterator[list[Row]]:
        for job in jobs:
            shard = self.catalog.split(job.split).shards[job.chunk]
            store = self.guide_store(job.split)
            index, logits = shard.index(), store.read("logits", job.chunk) if store else None
            side = max(self.networks[name].spec.preprocessing.size for name in job.names)
            rows = (Row(job, index, n, None if logits is None else logits[n]) for n in job.rows)
            yield from batched(rows, self.runtime.batch_size or self.hardware.batch_size(side))

    def _load(self, row: Row) -> Prepared:
        wanted = [self.networks[name].spec.preprocessing for name in row.job.names]
        return prepare(row.shard.read(row.position), wanted)

    def _stack(
        self, rows: list[Row], images: list[Prepared]
    ) -> tuple[list[Row], Pixels, torch.Tensor | None]:
        pixels = stack(images, pin=self.hardware.device.type == "cuda")
        logits = np.array([row.prior_logits for row in rows]) if self.guide else None
        return rows, pixels, None if logits is None else torch.from_numpy(logits)

    def _keep(self, name: str, job: Job, index: ShardIndex, features: torch.Tensor) -> None:
        values = features.cpu().numpy()
        _check_finite(name, values, [index.paths[row] for row in job.rows])
        self.parts[name].write(self._row_keys(job.split, job.chunk)[job.rows], values)

    def labelled(
        self, name: str, split: str, classes: Sequence[str], shards: int | None = None
    ) -> Iterator[Chunk]:
        """The computed features, with their labels and paths, a shard at a time."""
        data = self.catalog.split(split)
        for chunk, shard in enumerate(data.shards[:shards]):
            index = shard.index()
            yield {
                "features": self.parts[name].read(self._row_keys(split, chunk)),
                "labels": data.relabel(index.labels, classes),
                "paths": np.array(index.paths, dtype=object),
            }

    def fill(self, wanted: Mapping[str, Sequence[str]]) -> None:
        """Write the stores of the named networks for each split. The networks must be saved."""
        for split, names in wanted.items():
            self.compute(split, names)
            for name in names:
                self.ranks.on_first(lambda: self._write(name, split))  # noqa: B023

    def _write(self, name: str, split: str) -> None:
        network, data = self.networks[name], self.catalog.split(split)
        guide = self.guide_store(split) if network.spec.prior else None

        def chunks() -> Iterator[Chunk]:
            for number, chunk in enumerate(self.labelled(name, split, network.spec.classes)):
                logits = network.head(torch.from_numpy(chunk["features"])).numpy()
                _check_finite(name, logits, chunk["paths"])
                prior = {"prior_logits": guide.read("logits", number)} if guide else {}
                yield {"logits": logits, **chunk, **prior}

        target = self.catalog.store_folder(name, split)
        if not self.guide:  # Images of the old store may now lie in a split that is yet to come.
            with suppress(StaleError):
                self.parts[name].salvage([Store.open(target, "")], self._digests())
        with replacing(target, self.catalog.workspace.work) as folder:
            write_store(
                folder,
                chunks(),
                data.rows,
                data.shard_size,
                fingerprint=self.catalog.store_inputs(name, split),
                split=split,
                classes=network.spec.classes,
                body=self.parts[name].body,
                keys=self.keys(split),
            )
        log.info("%s: stored %s (%d images, on %s).", name, split, data.rows, self.hardware)

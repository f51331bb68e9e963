"""The one loop that runs networks over shards and into stores."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from pvit.errors import PvitError
from pvit.files import fingerprint, replacing
from pvit.hardware import Hardware
from pvit.networks.batches import Pixels, stack
from pvit.networks.network import Network
from pvit.networks.runner import Runner
from pvit.prefetch import prefetch
from pvit.preprocessing import prepare
from pvit.progress import progress
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks
from stores.outputs import Chunk, write_store
from stores.parts import Parts
from stores.shards import ShardIndex

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One shard, and the networks that have yet to see it."""

    split: str
    chunk: int
    names: tuple[str, ...]


def _check_finite(name: str, values: np.ndarray, paths: Sequence[str] | np.ndarray) -> None:
    if len(broken := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise PvitError(f"The network {name} gave NaN or infinity for {paths[broken[0]]}.")


class Inference:
    """Computes features a shard at a time, and later joins them with a head into stores.

    With `guide`, the networks read that prior's stored logits.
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
        self.hardware = Hardware.choose(runtime.device, runtime.precision, runtime.backend)
        root = catalog.workspace.parts / ("trained" if guide else "priors")
        self.parts = {
            name: Parts(root, network.body_fingerprint(), network.spec.width)
            for name, network in networks.items()
        }
        self._runner = cache(lambda names: Runner({n: networks[n] for n in names}, self.hardware))
        self.keys = cache(self._keys)
        self.guide_store = cache(lambda split: catalog.store(guide, split) if guide else None)

    def _keys(self, split: str) -> list[str]:
        """For each shard, a fingerprint of all that goes into the networks."""
        keys = [shard.key for shard in self.catalog.split(split).shards]
        if store := self.guide_store(split):
            pairs = zip(keys, store.manifest.checksums["logits"], strict=True)
            return [fingerprint(*pair) for pair in pairs]
        return keys

    def compute(self, split: str, names: Sequence[str], shards: int | None = None) -> None:
        """Compute these networks' missing features for a split, or its first `shards` shards."""
        jobs = self.ranks.on_first(lambda: self._plan(split, names, shards))
        wanted = self.catalog.split(split).shards[:shards]
        if jobs and len(jobs) < len(wanted):
            log.info("%s: %d of %d shards are done.", split, len(wanted) - len(jobs), len(wanted))
        mine = jobs[self.ranks.rank :: self.ranks.size]
        total = sum(wanted[job.chunk].rows for job in mine)
        if mine:
            self._runner(mine[-1].names).expect(total)
        with progress(f"{', '.join(names)}: {split}", total=total) as bar:
            done: list[dict[str, torch.Tensor]] = []
            batches = prefetch(self._load, self._batches(mine), self.runtime.workers)
            for job, index, rows, pixels, logits in batches:
                outputs = self._runner(job.names)(pixels, logits)
                done.append({name: each.features for name, each in outputs.items()})
                bar.update(len(rows))
                if rows.stop == len(index.paths):
                    for name in job.names:
                        self._keep(name, job, index, torch.cat([batch[name] for batch in done]))
                    done = []
        self.ranks.barrier()

    def _plan(self, split: str, names: Sequence[str], shards: int | None) -> list[Job]:
        keys = self.keys(split)[:shards]
        for name in names:
            self.parts[name].salvage(self.catalog.store_folder(name, split), set(keys))
        missing = [tuple(name for name in names if not self.parts[name].has(key)) for key in keys]
        return [Job(split, chunk, lacking) for chunk, lacking in enumerate(missing) if lacking]

    def _batches(
        self, jobs: list[Job]
    ) -> Iterator[tuple[Job, ShardIndex, range, np.ndarray | None]]:
        for job in jobs:
            shard = self.catalog.split(job.split).shards[job.chunk]
            store = self.guide_store(job.split)
            index, logits = shard.index(), store.read("logits", job.chunk) if store else None
            side = max(self.networks[name].spec.preprocessing.size for name in job.names)
            size = self.runtime.batch_size or self.hardware.batch_size(side)
            for start in range(0, shard.rows, size):
                yield job, index, range(start, min(start + size, shard.rows)), logits

    def _load(
        self, task: tuple[Job, ShardIndex, range, np.ndarray | None]
    ) -> tuple[Job, ShardIndex, range, Pixels, torch.Tensor | None]:
        job, index, rows, logits = task
        wanted = [self.networks[name].spec.preprocessing for name in job.names]
        images = [prepare(index.read(row), wanted) for row in rows]
        pixels = stack(images, pin=self.hardware.device.type == "cuda")
        return job, index, rows, pixels, None if logits is None else torch.tensor(logits[rows])

    def _keep(self, name: str, job: Job, index: ShardIndex, features: torch.Tensor) -> None:
        values = features.cpu().numpy()
        _check_finite(name, values, index.paths)
        self.parts[name].write(self.keys(job.split)[job.chunk], values)

    def labelled(
        self, name: str, split: str, classes: Sequence[str], shards: int | None = None
    ) -> Iterator[Chunk]:
        """The computed features, with their labels and paths, a shard at a time."""
        data = self.catalog.split(split)
        for shard, key in zip(data.shards[:shards], self.keys(split), strict=False):
            index = shard.index()
            yield {
                "features": self.parts[name].read(key),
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

"""Shuffled batches of images, each joined to its label and its prior's stored logits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvit.hardware import send
from pvit.networks.batches import stack
from pvit.prefetch import batched, prefetch
from pvit.preprocessing import Preprocessing, prepare
from stages.common.ranks import Ranks
from stores.outputs import Store
from stores.shards import ShardIndex, Split

# Shards are shuffled when they are packed, so mixing a few at a time is enough.
WINDOW_SHARDS = 16


class Row(NamedTuple):
    shard: ShardIndex
    position: int
    prior_logits: np.ndarray
    label: int
    """A position among the prior's classes, whose order may differ from the split's."""


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    prior_logits: Tensor


@dataclass(frozen=True)
class Batches:
    split: Split
    store: Store
    preprocessing: Preprocessing
    device: torch.device
    workers: int | None = None

    def _join(self, chunk: int) -> list[Row]:
        """Joins a shard to its logits and labels, before any shuffling."""
        index, logits = self.split.shards[chunk].index(), self.store.read("logits", chunk)
        labels = self.store.read("labels", chunk).tolist()
        return [Row(index, n, logits[n], label) for n, label in enumerate(labels)]

    def shuffled_rows(self, seed: int, epoch: int) -> Iterator[Row]:
        """Every row once, in an order that depends on the seed and the epoch alone."""
        random = np.random.default_rng([seed, epoch])
        chunks = random.permutation(len(self.split.shards))
        for window in np.array_split(chunks, -(-len(chunks) // WINDOW_SHARDS)):
            rows = [row for chunk in window for row in self._join(int(chunk))]
            yield from (rows[position] for position in random.permutation(len(rows)))

    def epoch(self, seed: int, epoch: int, size: int, skip: int, ranks: Ranks) -> Iterator[Batch]:
        """This rank's share of each whole batch after the first `skip`.

        The batches do not depend on the number of ranks, and every rank gets as many.
        """
        rows = self.shuffled_rows(seed, epoch)
        whole = islice(batched(rows, size), skip, self.split.rows // size)
        return self._decode(batch[ranks.rank :: ranks.size] for batch in whole)

    def first(self, count: int, size: int) -> Iterator[Batch]:
        """The first `count` rows, in their stored order."""
        rows = islice((row for chunk in self.store.chunks for row in self._join(chunk)), count)
        return self._decode(batched(rows, size))

    def _decode(self, batches: Iterable[Sequence[Row]]) -> Iterator[Batch]:
        for batch in prefetch(self._load, batches, self.workers):
            yield Batch(*(send(part, self.device) for part in batch))

    def _load(self, rows: Sequence[Row]) -> Batch:
        images = [prepare(row.shard.read(row.position), [self.preprocessing]) for row in rows]
        return Batch(
            stack(images, pin=self.device.type == "cuda")[self.preprocessing],
            torch.tensor([row.label for row in rows]),
            torch.from_numpy(np.stack([row.prior_logits for row in rows])),
        )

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
from pvit.prefetch import batched, prefetch_batches
from pvit.preprocessing import Prepared, Preprocessing, prepare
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
    key: int
    """The row's number in `train`. Rows of other splits count down from -1."""


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    prior_logits: Tensor
    keys: Tensor
    """These stay on the CPU."""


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
        keys = chunk * self.split.shard_size + np.arange(len(labels))
        keys = keys if self.store.manifest.split == "train" else -1 - keys
        return [Row(index, n, logits[n], label, int(keys[n])) for n, label in enumerate(labels)]

    def take(self, numbers: np.ndarray) -> list[Row]:
        """The rows with these numbers, which ascend."""
        chunks, positions = np.divmod(numbers, self.split.shard_size)
        return [
            rows[position]
            for chunk in np.unique(chunks)
            for rows in [self._join(int(chunk))]
            for position in positions[chunks == chunk]
        ]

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
        return self.decode(batch[ranks.rank :: ranks.size] for batch in whole)

    def first(self, count: int, size: int) -> Iterator[Batch]:
        """The first `count` rows, in their stored order."""
        rows = islice((row for chunk in self.store.chunks for row in self._join(chunk)), count)
        return self.decode(batched(rows, size))

    def decode(self, batches: Iterable[Sequence[Row]]) -> Iterator[Batch]:
        for *parts, keys in prefetch_batches(self._load, batches, self._stack, self.workers):
            images, labels, prior_logits = (send(part, self.device) for part in parts)
            yield Batch(images, labels, prior_logits, keys)

    def _load(self, row: Row) -> Prepared:
        return prepare(row.shard.read(row.position), [self.preprocessing])

    def _stack(self, rows: Sequence[Row], images: list[Prepared]) -> Batch:
        return Batch(
            stack(images, pin=self.device.type == "cuda")[self.preprocessing],
            torch.tensor([row.label for row in rows]),
            torch.from_numpy(np.stack([row.prior_logits for row in rows])),
            torch.tensor([row.key for row in rows]),
        )

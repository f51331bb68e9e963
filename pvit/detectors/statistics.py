"""Summaries of the training rows, each built in one streamed pass and in bounded memory."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pvit.detectors.numerics import energy, gram, unit
from pvit.outputs import Outputs, ranks_in_class


def _groups(block: Outputs) -> Tensor:
    """Each row's label plus one, which is 0 for a row without a label."""
    if block.labels is None:
        return block.features.new_zeros(len(block), dtype=torch.long)
    return block.labels + 1


class Statistic(ABC):
    """Takes every training block through `add`, in order, and is read after `finish`."""

    large: ClassVar[bool] = False
    """Whether it holds so many vectors that very wide features must be projected first."""

    def __init__(self, first: Outputs, bank_size: int) -> None:
        self.width = first.features.shape[1]

    @abstractmethod
    def add(self, block: Outputs) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class Mean(Statistic):
    """The mean feature, (D,)."""

    def __init__(self, first: Outputs, bank_size: int) -> None:
        super().__init__(first, bank_size)
        self.mean = first.features.new_zeros(self.width, dtype=torch.float64)
        self.rows = 0

    def add(self, block: Outputs) -> None:
        self.mean += block.features.sum(0)
        self.rows += len(block)

    def finish(self) -> None:
        self.mean /= self.rows


class Moments(Statistic):
    """Class means (K, D), the overall mean, and the pooled and total covariances, in float64.

    K counts the classes that have rows; rows without a label form one more group. Each row is
    centred on an early estimate of its class's mean before the float32 product, and `finish`
    corrects for that estimate exactly. So one pass is enough, and nothing large cancels.
    """

    large = True

    def __init__(self, first: Outputs, bank_size: int) -> None:
        super().__init__(first, bank_size)
        groups = first.logits.shape[1] + 1
        self._anchors = first.features.new_zeros(groups, self.width)
        self._sums = self._anchors.double()
        self._counts = self._sums.new_zeros(groups)
        self._scatter = self._sums.new_zeros(self.width, self.width)

    def features(self, block: Outputs) -> Tensor:
        return block.features

    def add(self, block: Outputs) -> None:
        features, groups = self.features(block), _groups(block)
        counts = groups.bincount(minlength=len(self._counts))
        new = (counts > 0) & (self._counts == 0)
        if new.any():
            self._anchors[new] = self._by_group(features, groups)[new] / counts[new, None]
        centred = features - self._anchors[groups]
        self._counts += counts
        self._sums += self._by_group(centred, groups)
        self._scatter += gram(centred)

    def _by_group(self, rows: Tensor, groups: Tensor) -> Tensor:
        return torch.zeros_like(self._anchors).index_add_(0, groups, rows)

    def finish(self) -> None:
        present = self._counts > 0
        counts = self._counts[present, None]
        offsets = self._sums[present] / counts
        self.rows = int(counts.sum())
        self.unlabelled = int(self._counts[0])
        self.class_means = self._anchors[present] + offsets
        self.mean = (counts * self.class_means).sum(0) / self.rows
        self.pooled = (self._scatter - gram(counts.sqrt() * offsets)) / self.rows
        between = gram(counts.sqrt() * (self.class_means - self.mean))
        self.total = self.pooled + between / self.rows

    @property
    def noise(self) -> float:
        """A variance that rounding can explain: four times what bfloat16 adds to a feature."""
        mean_square = (self.total.trace() + self.mean.square().sum()) / self.width
        return max(1e-5 * float(mean_square), 1e-30)


class UnitMoments(Moments):
    """The same moments, of unit-length features."""

    def features(self, block: Outputs) -> Tensor:
        return unit(block.features)


class Reservoir:
    """A uniform sample of at most `size` rows of a stream (Vitter's algorithm R).

    The generator has a fixed seed and gives one draw a row, so the sample depends on the order
    of the rows alone, and two reservoirs of one size keep the same rows.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._seen = 0
        self._random = np.random.default_rng(0)
        self._kept = torch.empty(0)

    def add(self, rows: Tensor) -> None:
        room = min(max(self._size - self._seen, 0), len(rows))
        if room:
            self._append(rows[:room])
        if room < len(rows):
            self._replace(rows[room:])

    def sample(self) -> Tensor:
        """A copy where most of the room is unused, since pickling a view writes all of it."""
        rows = self._kept[: self._seen]
        return rows.clone() if 4 * len(rows) < len(self._kept) else rows

    def _append(self, rows: Tensor) -> None:
        end = self._seen + len(rows)
        if end > len(self._kept):
            # A CPU's pages cost nothing until they are written, so ample room spares the copies.
            room = max(4 * end, 2**28 // rows[0].numel() if rows.is_cpu else 0)
            grown = rows.new_empty(min(room, self._size), *rows.shape[1:])
            if self._seen:
                grown[: self._seen] = self.sample()
            self._kept = grown
        self._kept[self._seen : end] = rows
        self._seen = end

    def _replace(self, rows: Tensor) -> None:
        ordinals = self._seen + 1 + np.arange(len(rows))
        slots = (self._random.random(len(rows)) * ordinals).astype(np.int64)
        # Where several rows draw one slot, the last one stays.
        drawn = np.flatnonzero(slots < self._size)[::-1]
        winners = drawn[np.unique(slots[drawn], return_index=True)[1]]
        self._kept[torch.from_numpy(slots[winners])] = rows[torch.from_numpy(winners)]
        self._seen += len(rows)


class Bank(Statistic):
    """At most `bank_size` unit-length training features (M, D), and their energies (M,)."""

    large = True

    def __init__(self, first: Outputs, bank_size: int) -> None:
        super().__init__(first, bank_size)
        self._features = Reservoir(bank_size)
        self._energies = Reservoir(bank_size)
        self._counts = first.features.new_zeros(first.logits.shape[1] + 1, dtype=torch.long)

    def add(self, block: Outputs) -> None:
        self._features.add(unit(block.features))
        self._energies.add(energy(block.logits).float())
        self._counts += _groups(block).bincount(minlength=len(self._counts))

    def finish(self) -> None:
        self.features = self._features.sample()
        self.energies = self._energies.sample()
        sizes = self._counts[1:][self._counts[1:] > 0]
        share = int(sizes.min()) / int(sizes.sum()) if len(sizes) else 1 / (len(self._counts) - 1)
        self.rarest = round(share * len(self.features))  # The bank's rows of the rarest class.


class Landmarks(Statistic):
    """The first `share` rows of each class, at most ROWS in all: features (M, D), labels (M,)."""

    ROWS = 4096
    large = True

    def __init__(self, first: Outputs, bank_size: int) -> None:
        super().__init__(first, bank_size)
        classes = first.logits.shape[1]
        self.share = self.ROWS // classes
        self._counts = first.features.new_zeros(classes + 1, dtype=torch.long)
        self._kept: list[tuple[Tensor, Tensor]] = []

    def add(self, block: Outputs) -> None:
        groups = _groups(block)
        earlier = torch.from_numpy(ranks_in_class(groups.numpy(force=True))).to(groups)
        rows = self._counts[groups] + earlier < self.share
        self._kept.append((block.features[rows], groups[rows] - 1))
        self._counts += groups.bincount(minlength=len(self._counts))

    def finish(self) -> None:
        self.features, self.labels = map(torch.cat, zip(*self._kept, strict=True))
        self.unlabelled, self._kept = int(self._counts[0]), []


class Activations(Statistic):
    """The training activations as one flat array: all of them, or 8 million in sampled rows."""

    def __init__(self, first: Outputs, bank_size: int) -> None:
        super().__init__(first, bank_size)
        self._rows = Reservoir(max(2**23 // self.width, 1))

    def add(self, block: Outputs) -> None:
        self._rows.add(block.features)

    def finish(self) -> None:
        self.values = self._rows.sample().flatten().cpu().numpy()

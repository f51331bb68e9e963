"""The training rows that detectors are fitted on, and the statistics that they share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from pvit.detectors import projection
from pvit.detectors.projection import Projection
from pvit.detectors.statistics import Mean, Statistic
from pvit.errors import PvitError
from pvit.hardware import keep_freed_memory
from pvit.outputs import Head, Outputs
from pvit.prefetch import Rereadable

BLOCK_ROWS = 4096
BLOCK_VALUES = 2**25
BANK_SIZE = 200_000
NO_ROWS = "There are no training rows to fit on."


def check_shapes(outputs: Outputs) -> None:
    """Refuse arrays that are not one vector, or one label, a row."""
    for name, array in outputs.arrays().items():
        if array.ndim != (1 if name == "labels" else 2):
            wanted = "(rows,)" if name == "labels" else "(rows, columns)"
            raise PvitError(f"`{name}` has shape {tuple(array.shape)}; it must be {wanted}.")


class Reference:
    """Training rows, with statistics that are computed on first use and then kept.

    `batches` is one `Outputs`, or an iterable of them that can be read more than once; a plain
    iterator can't, so it is read into memory. Statistics are computed on the rows' device.
    `bank_size` bounds the rows kept for neighbour search.
    """

    def __init__(
        self,
        batches: Outputs | Iterable[Outputs],
        head: Head | None = None,
        bank_size: int = BANK_SIZE,
    ) -> None:
        if bank_size < 1:
            raise PvitError(f"bank_size must be at least 1, not {bank_size}.")
        if isinstance(batches, Outputs):
            batches = [batches]
        self._batches = list(batches) if isinstance(batches, Iterator) else batches
        self._statistics: dict[type[Statistic], Statistic] = {}
        self._rows: int | None = None
        self._begun: Iterator[Outputs] | None = None
        self.head = head
        self.projection: Projection | None = None
        """What made these rows from wider ones."""
        keep_freed_memory()
        self.bank_size = bank_size

    @cached_property
    def first(self) -> Outputs:
        """The first block, which tells the shapes and the device. The next pass goes on from it."""
        blocks = _regroup(self._batches)
        if (first := next(blocks, None)) is None:
            raise PvitError(NO_ROWS)
        self._begun = chain([first], blocks)
        return first

    def suited_to(self, kinds: Iterable[type[Statistic]]) -> "Reference":
        """These rows, or their projection if they are too wide for one of these statistics."""
        large = any(kind.large for kind in kinds)
        too_wide = large and self.first.features.shape[1] > projection.MAX_WIDTH
        return self._projected if too_wide else self

    @cached_property
    def _projected(self) -> "Reference":
        features, head = self.first.features, self.head
        project = Projection.seeded(features.shape[1], features.device)
        if head is not None and head.weight.shape[1:] == features.shape[1:]:
            head = Head(project(torch.as_tensor(head.weight).to(features)), head.bias)
        batches = Rereadable(partial(_project, self._batches, project))
        narrow = Reference(batches, head, self.bank_size)
        narrow.projection = project
        return narrow

    def blocks(self) -> Iterator[Outputs]:
        """One pass, in float32 blocks whose bounds do not depend on how the rows were batched."""
        blocks, self._begun = self._begun or _regroup(self._batches), None
        rows = 0
        for block in blocks:
            self.__dict__.setdefault("first", block)
            rows += len(block)
            yield block
        if self._rows not in (None, rows):
            raise PvitError(
                f"The training batches gave {self._rows} rows, then {rows}. "
                "They must give the same rows each time they are read."
            )
        if not rows:
            raise PvitError(NO_ROWS)
        self._rows = rows

    @torch.no_grad()
    def gather(self, kinds: Iterable[type[Statistic]]) -> None:
        """Compute those of these statistics that are still missing, together in one pass."""
        missing = set(kinds) - set(self._statistics)
        if not missing:
            return
        mean: Mean | None = None
        building: dict[type[Statistic], Statistic] = {}
        for block in self.blocks():
            if mean is None:
                mean = Mean(block, self.bank_size)
                building = {kind: kind(block, self.bank_size) for kind in missing} | {Mean: mean}
            with torch.autocast(block.features.device.type, enabled=False):
                for statistic in building.values():
                    statistic.add(block)
            if not mean.mean.isfinite().all():
                row = mean.rows - len(block) + int(block.features.isfinite().all(1).int().argmin())
                raise PvitError(f"The features of training row {row} hold NaN or infinity.")
        for statistic in building.values():
            statistic.finish()
        self._statistics |= building

    def __getitem__[S: Statistic](self, kind: type[S]) -> S:
        self.gather([kind])
        return cast(S, self._statistics[kind])


def _project(batches: Iterable[Outputs], project: Projection) -> Iterator[Outputs]:
    return (replace(block, features=project(block.features)) for block in _regroup(batches))


def _regroup(batches: Iterable[Outputs]) -> Iterator[Outputs]:
    parts: list[Outputs] = []
    held = 0
    layout = None
    for given in batches:
        batch = _checked(given)
        columns = {name: tuple(array.shape[1:]) for name, array in batch.arrays().items()}
        layout = layout or columns
        if columns != layout:
            raise PvitError(f"The training batches differ in their columns: {layout}, {columns}.")
        size = max(1, min(BLOCK_ROWS, BLOCK_VALUES // max(batch.features.shape[1], 1)))
        while len(batch):
            part, batch = batch[: size - held], batch[size - held :]
            parts.append(part)
            held += len(part)
            if held == size:
                yield _joined(parts)
                parts, held = [], 0
    if parts:
        yield _joined(parts)


def _checked(batch: Outputs) -> Outputs:
    check_shapes(batch)
    classes = batch.logits.shape[1]
    if batch.labels is not None and ((batch.labels < -1) | (batch.labels >= classes)).any():
        raise PvitError(f"Labels must lie from 0 to {classes - 1}, or be -1 for no label.")
    return Outputs(batch.logits, batch.features, labels=batch.labels)


def _joined(parts: list[Outputs]) -> Outputs:
    block = (parts[0] if len(parts) == 1 else Outputs.concatenate(parts)).map(Tensor.detach)
    if block.features.device.type == "mps":  # The statistics need float64.
        block = block.to("cpu")
    labels = None if block.labels is None else block.labels.to(block.features.device).long()
    return Outputs(block.logits.float(), block.features.float(), labels=labels)

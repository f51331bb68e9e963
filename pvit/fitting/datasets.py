"""The images of a torch Dataset or DataLoader as they are stored, without their transform."""

import copy
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from pvit.errors import PvitError
from pvit.names import class_name


class Stored:
    """A Dataset that holds images itself, with its `transform` set aside."""

    def __init__(self, dataset: Any) -> None:
        self.transform, plain = getattr(dataset, "transform", None), copy.copy(dataset)
        if self.transform is not None:
            plain.transform = lambda image: image
        self.rows = list(plain) if isinstance(plain, IterableDataset) else plain
        # A target transform may renumber the labels, and `classes` then does not name them.
        names = (
            None if getattr(plain, "target_transform", None) else getattr(plain, "classes", None)
        )
        self.classes = None if names is None else [class_name(str(name)) for name in names]

    def pair(self, row: int) -> Sequence[Any]:
        """The image, and its label or None."""
        try:
            item = self.rows[row]
        except Exception as error:  # The user's code may raise anything.
            changed = "" if self.transform is None else " once its `transform` is set aside"
            raise PvitError(
                f"The Dataset fails on item {row}{changed}: {error!r}. Give paths and labels."
            ) from error
        return (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)


def stored_rows(dataset: Any) -> list[tuple[Stored, int]]:
    """For each image that the Dataset or the DataLoader gives, where it is stored."""
    if isinstance(dataset, DataLoader):
        rows = stored_rows(dataset.dataset)
        sampler = getattr(dataset.batch_sampler, "sampler", dataset.sampler)
        if isinstance(dataset.dataset, IterableDataset):
            return rows
        # A sampler that draws with replacement would in time give every image.
        drawn = range(len(rows)) if getattr(sampler, "replacement", False) else sorted(set(sampler))
        return [rows[row] for row in drawn]
    if isinstance(dataset, Subset):
        rows = stored_rows(dataset.dataset)
        return [rows[row] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [row for part in dataset.datasets for row in stored_rows(part)]
    stored = Stored(dataset)
    return [(stored, row) for row in range(len(stored.rows))]

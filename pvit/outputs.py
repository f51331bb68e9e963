"""What a network gives for a batch of images, and the linear head between its two parts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pvit.errors import PvitError


class Head(NamedTuple):
    """`logits = features @ weight.T + bias`, with `weight` (C, D) and `bias` (C,)."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias.to(features), features, self.weight.to(features).T)

    def take(self, classes: Any) -> "Head":
        """The head of only these classes, given by their positions."""
        return Head(self.weight[classes], self.bias[classes])


@dataclass(frozen=True)
class Outputs:
    """Row-aligned arrays for N images, the same from a store as from a live batch.

    `logits` and `prior_logits` are (N, C), `features` (N, D) and `labels` (N,), with -1 for an
    image that has no label. NumPy arrays are accepted and become tensors.
    """

    logits: Tensor
    features: Tensor
    prior_logits: Tensor | None = None
    labels: Tensor | None = None

    def __post_init__(self) -> None:
        for name, array in self.arrays().items():
            object.__setattr__(self, name, torch.as_tensor(array))
        # `len` would fix the batch size in an exported graph.
        rows = {name: array.shape[0] for name, array in self.arrays().items()}
        if any(count != rows["logits"] for count in rows.values()):
            raise PvitError(f"The arrays differ in their number of rows: {rows}.")

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda array: array[rows])

    def arrays(self) -> dict[str, Tensor]:
        """The arrays that are present, by name."""
        named = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: array for name, array in named.items() if array is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: function(array) for name, array in self.arrays().items()})

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda array: array.to(device))

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        parts = [batch.arrays() for batch in batches]
        return cls(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def take_rows(batches: Iterable[Outputs], rows: np.ndarray) -> Outputs:
    """The rows with these ascending numbers, on the CPU. It reads no further than the last."""
    parts, start = [], 0
    for batch in batches:
        own = rows[(rows >= start) & (rows < start + len(batch))] - start
        parts.append(batch.to("cpu")[torch.from_numpy(own)])
        if (start := start + len(batch)) > rows.max(initial=0):
            break
    return Outputs.concatenate(parts)


def ranks_in_class(labels: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have its label."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks

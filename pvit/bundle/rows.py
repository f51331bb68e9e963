"""The features that a bundle keeps of some images, for `scan` and `teach`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pvit.outputs import ranks_in_class

UNKNOWN = -1
MAX_KNOWN_ROWS = 2_000
MAX_CALIBRATION_ROWS = 10_000
# Bounds each of those sets for very wide features, but not below MIN_ROWS.
MAX_VALUES, MIN_ROWS = 2**25, 500


@dataclass(frozen=True)
class FeatureRows:
    """Row-aligned values of N images, on the CPU."""

    features: Mapping[str, Tensor]
    """(N, D) for each network that the detector reads."""
    labels: Tensor
    """(N,) positions in the bundle's classes, or UNKNOWN."""
    names: Sequence[str] | None = None
    scores: Tensor | None = None
    """(N,) the detector's own scores, without what was taught."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | np.ndarray) -> Self:
        """By positions or by a mask."""
        picked = torch.arange(len(self))[torch.as_tensor(rows)]
        return type(self)(
            {name: own[picked] for name, own in self.features.items()},
            self.labels[picked],
            None if self.names is None else [self.names[row] for row in picked.tolist()],
            None if self.scores is None else self.scores[picked],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Names and scores are kept where every part has them."""
        names = [part.names for part in parts if part.names is not None]
        scores = [part.scores for part in parts if part.scores is not None]
        return cls(
            {name: torch.cat([p.features[name] for p in parts]) for name in parts[0].features},
            torch.cat([part.labels for part in parts]),
            [name for own in names for name in own] if len(names) == len(parts) else None,
            torch.cat(scores) if len(scores) == len(parts) else None,
        )

    def state(self, prefix: str) -> dict[str, Tensor]:
        state = {f"features/{n}": own for n, own in enumerate(self.features.values())}
        state["labels"] = self.labels
        if self.scores is not None:
            state["scores"] = self.scores
        if self.names is not None:
            text = bytearray(json.dumps(list(self.names)).encode())
            state["names"] = torch.frombuffer(text, dtype=torch.uint8)
        return {f"{prefix}/{key}": own.contiguous().clone() for key, own in state.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], prefix: str, networks: Sequence[str]) -> Self:
        names = state.get(f"{prefix}/names")
        return cls(
            {name: state[f"{prefix}/features/{n}"] for n, name in enumerate(networks)},
            state[f"{prefix}/labels"],
            None if names is None else json.loads(names.numpy().tobytes()),
            state.get(f"{prefix}/scores"),
        )


class Kept(NamedTuple):
    known: FeatureRows
    """Training images, one of each group, named relative to their source."""
    calibration: FeatureRows
    """The images that set the threshold, with scores. Labels are the classifier's answers."""
    examples: FeatureRows
    """The images that were taught, named by a digest of their content."""
    same_source: bool = True
    """Whether the calibration images were cut from the training images."""

    def state(self) -> dict[str, Tensor]:
        parts = {"known": self.known, "calibration": self.calibration, "examples": self.examples}
        state = {key: own for name, rows in parts.items() for key, own in rows.state(name).items()}
        return state | ({} if self.same_source else {"other_source": torch.tensor(True)})

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], networks: Sequence[str]) -> Self:
        def rows(name: str) -> FeatureRows:
            return FeatureRows.from_state(state, name, networks)

        return cls(
            rows("known"), rows("calibration"), rows("examples"), "other_source" not in state
        )


def row_limit(rows: int, width: int) -> int:
    """How many rows of this total width are kept, of at most `rows`."""
    return min(rows, max(MIN_ROWS, MAX_VALUES // width))


def balanced(labels: np.ndarray, limit: int) -> np.ndarray:
    """The ascending positions of at most `limit` rows: the first of each class, in turns."""
    return np.sort(np.argsort(ranks_in_class(labels), kind="stable")[:limit])


def spaced(count: int, limit: int) -> Tensor:
    """At most `limit` evenly spaced positions among `count`."""
    taken = min(count, limit)
    return torch.arange(taken) * count // max(taken, 1)

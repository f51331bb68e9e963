"""A weighted sum of standardised scores, from one network or several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pvit.detectors import Detector, restore, score_all
from pvit.detectors.numerics import unit
from pvit.networks.factories import Factories
from pvit.outputs import Outputs
from pvit.terms import Choice, Term

FLOOR = "floor"


def under(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): own for key, own in state.items() if key.startswith(prefix)}


class Floor(nn.Module):
    """The least score of a row: `max(directions · z / ‖z‖ + offsets)` over the rare classes."""

    directions: Tensor
    offsets: Tensor

    def __init__(self, directions: Tensor, offsets: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions)
        self.register_buffer("offsets", offsets)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (unit(features) @ self.directions.T + self.offsets).amax(dim=1)


class Combination(nn.Module):
    """`Σ weight · (score − mean) / deviation` over its terms, each with a fitted detector.

    A `floor` reads the features of `floor_network`, and lifts the sum where it is higher.
    """

    def __init__(
        self,
        terms: Sequence[Term],
        detectors: Sequence[Detector],
        floor: Floor | None = None,
        floor_network: str = "",
    ) -> None:
        super().__init__()
        self.terms, self.detectors = list(terms), list(detectors)
        self.members = nn.ModuleList(detectors)
        self.floor, self.floor_network = floor, floor_network

    def forward(self, outputs: Mapping[str, Outputs]) -> Tensor:
        """Scores (N,) from each network's outputs, in a form that ONNX export can trace."""
        rows = (outputs[term.network] for term in self.terms)
        pairs = zip(self.detectors, rows, strict=True)
        return self._total((d(r.logits, r.features, r.prior_logits) for d, r in pairs), outputs)

    def score(self, outputs: Mapping[str, Outputs]) -> Tensor:
        """The same scores, with checks, in blocks, and sharing work between detectors."""
        # Terms go by number: in a bundle, classes from two files can have one name.
        scores: dict[str, Tensor] = {}
        for network, own in outputs.items():
            numbers = (n for n, term in enumerate(self.terms) if term.network == network)
            scores |= score_all({str(n): self.detectors[n] for n in numbers}, own)
        return self._total((scores[str(n)] for n in range(len(self.terms))), outputs)

    def _total(self, scores: Iterable[Tensor], outputs: Mapping[str, Outputs]) -> Tensor:
        parts = [term.scale(own) for term, own in zip(self.terms, scores, strict=True)]
        total = torch.stack(parts).sum(dim=0)
        if self.floor is None:
            return total
        return total.maximum(self.floor(outputs[self.floor_network].features).to(total))

    def state(self) -> dict[str, Tensor]:
        """The fitted tensors, for one safetensors file."""
        parts = {str(number): detector.state() for number, detector in enumerate(self.detectors)}
        parts |= {} if self.floor is None else {FLOOR: self.floor.state_dict()}
        return {f"{part}/{key}": t.cpu() for part in parts for key, t in parts[part].items()}

    @classmethod
    def from_state(
        cls, choice: Choice, state: Mapping[str, Tensor], factories: Factories | None = None
    ) -> Self:
        terms, floor = choice.terms, under(state, f"{FLOOR}/")
        loaded = [
            restore(term.detector, under(state, f"{n}/"), factories or {})
            for n, term in enumerate(terms)
        ]
        if choice.rare and floor:
            return cls(terms, loaded, Floor(**floor), choice.rare.network)
        return cls(terms, loaded)

"""A weighted sum of standardised scores, from one network or several."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pvit.detectors import Detector, create, score_all
from pvit.outputs import Outputs
from pvit.terms import Term


class Combination(nn.Module):
    """`Σ weight · (score − mean) / deviation` over its terms, each with a fitted detector."""

    def __init__(self, terms: Sequence[Term], detectors: Sequence[Detector]) -> None:
        super().__init__()
        self.terms, self.detectors = list(terms), list(detectors)
        self.members = nn.ModuleList(detectors)

    def forward(self, outputs: Mapping[str, Outputs]) -> Tensor:
        """Scores (N,) from each network's outputs, in a form that ONNX export can trace."""
        parts = []
        for term, detector in zip(self.terms, self.detectors, strict=True):
            own = outputs[term.network]
            parts.append(term.scale(detector(own.logits, own.features, own.prior_logits)))
        return torch.stack(parts).sum(dim=0)

    def score(self, outputs: Mapping[str, Outputs]) -> Tensor:
        """The same scores, with checks, in blocks, and sharing work between detectors."""
        pairs = list(zip(self.terms, self.detectors, strict=True))
        scores = {
            network: score_all({t.detector: d for t, d in pairs if t.network == network}, own)
            for network, own in outputs.items()
        }
        parts = [term.scale(scores[term.network][term.detector]) for term in self.terms]
        return torch.stack(parts).sum(dim=0)

    def state(self) -> dict[str, Tensor]:
        """The fitted tensors, for one safetensors file."""
        return {
            f"{number}/{key}": tensor.cpu()
            for number, detector in enumerate(self.detectors)
            for key, tensor in detector.state().items()
        }

    @classmethod
    def from_state(cls, terms: Sequence[Term], state: Mapping[str, Tensor]) -> Self:
        def own(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        loaded = [create(term.detector).load_state(own(f"{n}/")) for n, term in enumerate(terms)]
        return cls(terms, loaded)

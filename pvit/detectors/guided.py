"""PViT's prior-guided energies (arXiv 2410.20631): `±E · G`, from logits `l` and the prior's `p`.

Cross-entropy and KL divergence grow for unknown images, so they take a minus sign. The Euclidean
distance grows for known images, where the prior's logits are longer, and takes a plus.
"""

from torch import Tensor

from pvit.detectors.base import Detector
from pvit.detectors.numerics import energy, length, log1p, log_softmax, odds_against, to_float64
from pvit.errors import PvitError
from pvit.outputs import Outputs


class GuidedEnergy(Detector):
    needs_prior = True
    needs_classes = True

    def guidance(self, logits: Tensor, prior: Tensor) -> Tensor:
        """`G` with its sign, from two (N, C) arrays to (N,)."""
        raise NotImplementedError

    def score_rows(self, rows: Outputs) -> Tensor:
        if rows.prior_logits is None:
            raise PvitError(f"{self.name} needs `prior_logits`.")
        return energy(rows.logits) * self.guidance(rows.logits, rows.prior_logits)


class CrossEntropyGuided(GuidedEnergy):
    """`−E · G` with `G = −log softmax(p)[argmax l]`."""

    name = "pge-ce"

    def guidance(self, logits: Tensor, prior: Tensor) -> Tensor:
        chosen = prior.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return to_float64(chosen) - to_float64(prior.amax(1)) - log1p(odds_against(prior))


class DistanceGuided(GuidedEnergy):
    """`+E · G` with `G = ‖p − l‖₂`, on raw logits."""

    name = "pge-ed"

    def guidance(self, logits: Tensor, prior: Tensor) -> Tensor:
        return to_float64(length(prior - logits))


class DivergenceGuided(GuidedEnergy):
    """`−E · G` with `G = KL(softmax(p) ‖ softmax(l))`."""

    name = "pge-kl"

    def guidance(self, logits: Tensor, prior: Tensor) -> Tensor:
        log_prior = log_softmax(prior)
        return (log_prior.exp() * (log_softmax(logits) - log_prior)).sum(1)

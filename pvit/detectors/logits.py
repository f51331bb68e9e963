"""Detectors that read the logits alone, and need no fit."""

import torch
from torch import Tensor

from pvit.detectors.base import Detector
from pvit.detectors.numerics import energy, log1p, odds_against, to_float64
from pvit.outputs import Outputs


class MaxSoftmax(Detector):
    """`max softmax(l) − 1` (Hendrycks and Gimpel, arXiv 1610.02136).

    The shift changes no ranking. It puts confident rows near 0, where floats can tell them apart.
    """

    name = "msp"
    needs_classes = True

    def score_rows(self, rows: Outputs) -> Tensor:
        odds = odds_against(rows.logits)
        return -odds / (1 + odds)


class MaxLogit(Detector):
    """`max l` (Hendrycks et al., arXiv 1911.11132)."""

    name = "maxlogit"
    needs_classes = True

    def score_rows(self, rows: Outputs) -> Tensor:
        return to_float64(rows.logits.amax(1))


class Energy(Detector):
    """`E = logsumexp(l)` (Liu et al., NeurIPS 2020)."""

    name = "energy"
    needs_classes = True

    def score_rows(self, rows: Outputs) -> Tensor:
        return energy(rows.logits)


class GeneralisedEntropy(Detector):
    """`−Σ (q(1 − q))^γ` over the `top` largest probabilities `q` (Liu et al., CVPR 2023)."""

    name = "gen"
    needs_classes = True

    def __init__(self, gamma: float = 0.1, top: int = 100) -> None:
        super().__init__()
        self.require(gamma > 0, "gamma must be above 0")
        self.require(isinstance(top, int) and top >= 1, "top must be a whole number from 1")
        self.gamma = gamma
        self.top = top

    def score_rows(self, rows: Outputs) -> Tensor:
        top = min(self.top, rows.logits.shape[1])
        largest = to_float64(rows.logits.topk(top, sorted=False).values)
        odds = odds_against(rows.logits)[:, None]
        behind = largest - largest.amax(1, keepdim=True)
        log_q = behind - log1p(odds)
        # For the winner, 1 − q would round to zero; the odds give it in full.
        rest = torch.where(behind == 0, odds / (1 + odds), 1 - log_q.exp())
        return -(self.gamma * (log_q + rest.log())).exp().sum(1)

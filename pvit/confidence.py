"""The probability that an image's class is right, if the image is of a known class.

torch is imported where it is used, so that a bundle's manifest can be read without it.
"""

from typing import TYPE_CHECKING

from pydantic import Field

from pvit.manifest import Record

if TYPE_CHECKING:
    from torch import Tensor

# Log-odds past this grow only logarithmically, since from 37 on float64 would round them all to 1.
SURE = 15.0


def log_odds(logits: "Tensor") -> "Tensor":
    """`log(p / (1 − p))` (N,) in float64, with `p` the top softmax probability of logits (N, C).

    It comes straight from the logits, so it still differs between rows whose `p` rounds to 1.
    """
    top = logits.topk(logits.shape[1], dim=1).values.double()
    others = (top[:, 1:] - top[:, 1:2]).exp().sum(dim=1).log()
    return top[:, 0] - top[:, 1] - others


class Confidence(Record):
    """Platt scaling: `sigmoid(slope · log_odds + bias)`. It orders images as the softmax does."""

    slope: float = Field(default=1.0, gt=0)
    bias: float = 0.0
    images: int = 0
    """How many labelled images it was fitted on. With none it is the softmax's own probability."""

    def __call__(self, logits: "Tensor") -> "Tensor":
        """The probabilities (N,), in float64."""
        return self.from_odds(log_odds(logits))

    def from_odds(self, odds: "Tensor") -> "Tensor":
        odds = self.slope * odds + self.bias
        odds = odds.clamp(max=SURE) + (odds.clamp(min=SURE) - (SURE - 1)).log()
        return 1 / (1 + (-odds).exp())

"""Virtual-logit matching (Wang et al., arXiv 2203.10807)."""

import torch
from torch import Tensor

from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.numerics import energy, gram, length, to_float64
from pvit.detectors.reference import Reference
from pvit.detectors.statistics import Moments
from pvit.outputs import Head, Outputs


def head_origin(head: Head) -> Tensor:
    """`−W⁺b`, (D,): the feature whose logits are nearest to zero.

    Singular values under 1e-4 of the largest count as zero: the rows of a softmax regression sum
    to zero but for rounding, and inverting that rounding would throw the origin far away.
    """
    weight, bias = head.weight.double(), head.bias.double()
    if len(weight) > weight.shape[1]:
        return -torch.linalg.pinv(gram(weight), rtol=1e-8, hermitian=True) @ (bias @ weight)
    return -(torch.linalg.pinv(gram(weight.T), rtol=1e-8, hermitian=True) @ bias) @ weight


class VirtualLogit(Detector):
    """`E − a‖r‖`, with `r` the part of `z − o` outside the training rows' principal space.

    The origin is `o = −W⁺b`, and the space is spanned by the top `dim` eigenvectors of the second
    moment about it. `a` is the size of the mean max-logit over the mean `‖r‖`, both on the
    training rows, which takes a second pass. `dim` defaults to 1000 from width 2048, to 512 from
    width 768, and else to half the width. It is cut where the rows would leave no residual.
    """

    name = "vim"
    needs_classes = True
    needs_fit = True
    statistics = (Moments,)
    fitted = ("origin", "residual_space", "weight")

    origin: Tensor
    residual_space: Tensor  # (D, D − dim)
    weight: Tensor

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.require(
            dim is None or (isinstance(dim, int) and dim >= 1), "dim must be a whole number from 1"
        )
        self.dim = dim

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        origin = head_origin(self.head_of(reference)).float()
        moments = reference[Moments]
        width = moments.width
        if self.dim is not None and self.dim >= width:
            raise Unsuitable(f"vim needs a dim below the width of the features, {width}.")
        offset = moments.mean - origin
        variances, directions = torch.linalg.eigh(moments.total + offset.outer(offset))
        usual = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
        dim = min(self.dim or usual, moments.rows // 2)
        rank = int((variances > moments.noise).sum())
        space = directions[:, : width - (dim if dim < rank else rank // 2)].float().contiguous()

        peaks, residuals = 0.0, 0.0
        for block in reference.blocks():
            peaks += float(block.logits.amax(1).sum())
            residuals += float(length((block.features - origin) @ space).sum())
        weight = abs(peaks) / max(residuals, moments.rows * moments.noise**0.5)
        return {"origin": origin, "residual_space": space, "weight": origin.new_tensor([weight])}

    def score_rows(self, rows: Outputs) -> Tensor:
        residual = length((rows.features - self.origin) @ self.residual_space)
        return energy(rows.logits) - to_float64(self.weight) * to_float64(residual)

"""Row-wise arithmetic that keeps its precision, in operators that ONNX Runtime has."""

import torch
from torch import Tensor

# A guard against division by zero. ONNX stores such constants in float32, so it cannot be smaller.
TINY = 1e-30


def to_float64(values: Tensor) -> Tensor:
    """In float64, or in float32 on Apple's GPUs, which have nothing wider."""
    return values.float() if values.device.type == "mps" else values.double()


def length(rows: Tensor) -> Tensor:
    """`‖row‖₂`, from (N, D) to (N,)."""
    if torch.compiler.is_compiling():
        return rows.square().sum(1).sqrt()
    return torch.linalg.vector_norm(rows, dim=1)


def unit(rows: Tensor) -> Tensor:
    """Rows (N, D) scaled to length 1. A row of zeros stays as it is."""
    return rows / length(rows).clamp_min(TINY)[:, None]


def log1p(values: Tensor) -> Tensor:
    """`log(1 + x)` for `x ≥ 0`. `torch.log1p` exports as that sum, which loses a small `x`."""
    series = values * (1 - values * (0.5 - values / 3))
    return torch.where(values < 1e-4, series, (1 + values).log())


def energy(logits: Tensor) -> Tensor:
    """`logsumexp`, from (N, C) to (N,) in float64."""
    top = logits.amax(1, keepdim=True)
    return to_float64(top[:, 0]) + to_float64((logits - top).exp_().sum(1)).log()


def odds_against(logits: Tensor) -> Tensor:
    """`(1 − q) / q` for the largest softmax probability `q`, from (N, C) to (N,) in float64.

    The other classes are summed apart from the winner and relative to the runner-up, so the odds
    stay above zero up to a lead of 700 in the logits.
    """
    top, winner = logits.max(1, keepdim=True)
    others = logits.scatter(1, winner, torch.finfo(torch.float32).min)
    second = others.amax(1, keepdim=True)
    spread = to_float64(others.sub_(second).exp_().sum(1))
    return spread * (to_float64(second) - to_float64(top))[:, 0].exp()


def log_softmax(logits: Tensor) -> Tensor:
    """(N, C) in float64, with the winner's entry accurate however close to zero it is."""
    logits = to_float64(logits)
    return logits - logits.amax(1, keepdim=True) - log1p(odds_against(logits))[:, None]


def kernel(cosines: Tensor, sharpness: float) -> Tensor:
    """The Gaussian kernel of rows of unit length: `exp(sharpness · (cos − 1))`."""
    return ((cosines - 1) * sharpness).exp_()


def gram(rows: Tensor, panel: int = 128) -> Tensor:
    """`rows.T @ rows`, (D, D), multiplying only the panels on and below the diagonal.

    Tall panels multiply quicker than wide ones.
    """
    width = rows.shape[1]
    product = rows.new_empty(width, width)
    for start in range(0, width, panel):
        strip = rows[:, start:].T @ rows[:, start : start + panel]
        product[start:, start : start + panel] = strip
        product[start : start + panel, start + panel :] = strip[panel:].T
    return product

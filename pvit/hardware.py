"""The device, the precision and the back end, chosen from what the machine has."""

import logging
import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Self

import torch

from pvit.errors import PvitError

log = logging.getLogger(__name__)

# What CUDA and ROCm say of a GPU that this build of torch has no code for.
_NO_KERNEL = ("no kernel image", "invalid device function")


class UnsupportedGpu(PvitError):
    """The installed torch cannot compute on this GPU."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    backend: str = "auto"
    """What runs the networks in inference on a CPU: see `Runner`."""

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", backend: str = "auto") -> Self:
        """CUDA, then MPS, then the CPU; bfloat16 only where it is not emulated."""
        chosen = _best_device() if device == "auto" else _tried(device)
        if precision == "auto":
            precision = "bfloat16" if has_bfloat16(chosen) else "float32"
        if precision not in ("float32", "bfloat16"):
            raise PvitError(f"The precision is auto, float32 or bfloat16, not {precision!r}.")
        if backend not in ("auto", "torch", "openvino"):
            raise PvitError(f"The back end is auto, torch or openvino, not {backend!r}.")
        if backend == "openvino" and not find_spec("openvino"):
            raise PvitError("The back end openvino is not installed: `pip install openvino`.")
        return cls(chosen, getattr(torch, precision), backend)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def scoring_device(self) -> torch.device:
        """Where detectors run. They need float64, which MPS lacks."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    def batch_size(self, image_size: int) -> int:
        """Enough to fill a GPU, or few enough that a CPU keeps the activations in its cache."""
        at_224 = {"cpu": 8, "cuda": 256}.get(self.device.type, 64)
        return max(1, min(256, int(at_224 * (224 / image_size) ** 2)))


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device. On CUDA the copy is queued, and the CPU does not wait for it."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def keep_freed_memory() -> None:
    """Let each batch's tensors reuse the pages of the last: a ViT on a CPU runs 10% faster.

    glibc hands freed memory back to the kernel past twice the largest block that it has seen
    freed, up to 32 MiB. This shows it such a block, without touching a page.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        try:
            return _tried("cuda")
        except UnsupportedGpu as error:
            _warn_once(f"Using the CPU. {error}")
    return _tried("mps" if torch.backends.mps.is_available() else "cpu")


def _tried(device: str) -> torch.device:
    """The device, after it has run a kernel. Allocating alone works on a GPU that is too old."""
    if device == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    try:
        probe = torch.ones(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        if any(text in cause for text in _NO_KERNEL):
            raise UnsupportedGpu(
                f"torch {torch.__version__} was not built for the GPU {device}, which is too old "
                "or too new for it. To use that GPU, install a build of torch that supports it."
            ) from None
        raise PvitError(f"The device {device!r} cannot be used: {cause}") from None
    return probe.device


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))

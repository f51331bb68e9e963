"""The device and the precision, chosen from what the machine has."""

import os
from dataclasses import dataclass
from typing import Self

import torch

from pvit.errors import PvitError


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> Self:
        """CUDA, then MPS, then the CPU; bfloat16 only where it is not emulated."""
        if device == "auto":
            mps = torch.backends.mps.is_available()
            device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
        if device == "cuda":
            device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
        try:
            chosen = torch.empty(1, device=device).device
        except (RuntimeError, AssertionError) as error:
            cause = str(error).splitlines()[0]
            raise PvitError(f"The device {device!r} cannot be used: {cause}") from None
        if precision == "auto":
            precision = "bfloat16" if _has_bfloat16(chosen) else "float32"
        if precision not in ("float32", "bfloat16"):
            raise PvitError(f"The precision is auto, float32 or bfloat16, not {precision!r}.")
        return cls(chosen, getattr(torch, precision))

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


def keep_freed_memory() -> None:
    """Let each batch's tensors reuse the pages of the last, which saves a tenth on a CPU.

    glibc hands freed memory back to the kernel past twice the largest block that it has seen
    freed, up to 32 MiB. This shows it such a block, without touching a page.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))

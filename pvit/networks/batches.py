"""Run a group of networks over prepared images, in batches that fit the device."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pvit.errors import PvitError, is_gpu_full
from pvit.hardware import send
from pvit.networks.group import NetworkGroup
from pvit.outputs import Outputs
from pvit.preprocessing import Prepared, Preprocessing

Pixels = Mapping[Preprocessing, Tensor]

# After this long a whole batch is tried again, since another program may have freed its memory.
LIMIT_SECONDS = 300
# For each group that has filled the GPU: the rows to run at once, and until when.
_limits: WeakKeyDictionary[NetworkGroup, tuple[int, float]] = WeakKeyDictionary()
# Two threads that use MPS at once can abort the process, even with different networks.
_MPS_LOCK = threading.Lock()


def stack(images: Sequence[Prepared], pin: bool = False) -> Pixels:
    """Join what `prepare` gave for each image into (N, H, W, 3) tensors."""
    stacked = {key: torch.from_numpy(np.stack([one[key] for one in images])) for key in images[0]}
    return {key: pixels.pin_memory() if pin else pixels for key, pixels in stacked.items()}


@torch.inference_mode()
def run_batch(
    group: NetworkGroup, pixels: Pixels, prior_logits: Tensor | None = None
) -> dict[str, Outputs]:
    """The group's outputs, on its device; from MPS, on the CPU.

    A batch that exhausts the GPU's memory is run in halves, and so are the batches that follow.
    """
    rows = len(next(iter(pixels.values())))
    limit, until = _limits.get(group, (rows, 0.0))
    size = limit if time.monotonic() < until else rows
    parts: list[dict[str, Outputs]] = []
    start = 0
    while start < rows:
        part = slice(start, start + size)
        images = {key: each[part] for key, each in pixels.items()}
        try:
            parts.append(_run(group, images, None if prior_logits is None else prior_logits[part]))
            start += size
        except RuntimeError as error:
            if not is_gpu_full(error):
                raise
            if (tried := min(size, rows - start)) == 1:
                raise PvitError(
                    "One image does not fit the GPU's memory. Lower `image_size`, or use the CPU."
                ) from None
            size = (tried + 1) // 2
            _limits[group] = size, time.monotonic() + LIMIT_SECONDS
    if len(parts) == 1:
        return parts[0]
    return {name: Outputs.concatenate(part[name] for part in parts) for name in parts[0]}


def _run(group: NetworkGroup, pixels: Pixels, prior_logits: Tensor | None) -> dict[str, Outputs]:
    device = next(group.buffers()).device
    on_mps = device.type == "mps"
    with _MPS_LOCK if on_mps else nullcontext():
        outputs = group(pixels, None if prior_logits is None else send(prior_logits, device))
        if on_mps:
            outputs = {name: own.to("cpu") for name, own in outputs.items()}
    return outputs

"""Run a group of networks over prepared images, in batches that fit the device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pvit.errors import PvitError
from pvit.networks.group import NetworkGroup
from pvit.outputs import Outputs
from pvit.preprocessing import Preprocessing

Pixels = Mapping[Preprocessing, Tensor]


def stack(images: Sequence[Mapping[Preprocessing, np.ndarray]], pin: bool = False) -> Pixels:
    """Join what `prepare` gave for each image into (N, H, W, 3) tensors."""
    stacked = {key: torch.from_numpy(np.stack([one[key] for one in images])) for key in images[0]}
    return {key: pixels.pin_memory() if pin else pixels for key, pixels in stacked.items()}


@torch.inference_mode()
def run_batch(
    group: NetworkGroup, pixels: Pixels, prior_logits: Tensor | None = None
) -> dict[str, Outputs]:
    """The group's outputs. A batch that exhausts the GPU's memory is run in halves."""
    rows = len(next(iter(pixels.values())))
    try:
        return group(pixels, prior_logits)
    except torch.OutOfMemoryError:
        if rows == 1:
            raise PvitError(
                "One image does not fit the GPU's memory. Lower `image_size`, or use the CPU."
            ) from None
    halves = [
        run_batch(
            group,
            {key: images[half] for key, images in pixels.items()},
            None if prior_logits is None else prior_logits[half],
        )
        for half in (slice(rows // 2), slice(rows // 2, rows))
    ]
    return {name: Outputs.concatenate(half[name] for half in halves) for name in halves[0]}

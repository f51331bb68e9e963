"""Made-up images that are far from any user's, so that a rehearsal also tests far OOD."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pvit.hardware import Hardware
from pvit.networks.network import Network

SIDE = 128
# Random colours on a grid of this many cells a side: from smooth blobs to pixel noise.
GRIDS = (2, 4, 8, 16, 32, SIDE)
FILTERS = (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)


def far_images() -> list[Image.Image]:
    random = np.random.default_rng(0)
    return [
        Image.fromarray(random.integers(0, 256, (grid, grid, 3), np.uint8)).resize(
            (SIDE, SIDE), resample
        )
        for grid in GRIDS
        for resample in FILTERS
    ]


def far_pixels(network: Network) -> Tensor:
    preprocessing = network.spec.preprocessing
    return torch.from_numpy(np.stack([preprocessing(image) for image in far_images()]))


@torch.no_grad()
def far_features(network: Network, hardware: Hardware) -> Tensor:
    """For a network that reads no prior. Rows that are not finite become zeros."""
    fast = network.for_inference(hardware)
    parts = [fast(part).features.cpu() for part in far_pixels(network).split(8)]
    return torch.cat(parts).nan_to_num(0, 0, 0)

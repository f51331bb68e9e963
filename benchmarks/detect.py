"""Warm `detect` on JPEG files, against the bundle's networks alone in float32 eager."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image

import pvit
from benchmarks.harness import Comparison, Options, in_turns, write_photos
from pvit.networks.network import Network
from pvit.networks.spec import WEIGHTS_FILE
from pvit.networks.vit import ViTBody


def run(options: Options) -> Iterator[Comparison]:
    load = partial(pvit.load, options.bundle, options.device, options.precision)
    bundles = {backend: load(backend=backend) for backend in options.backends}
    device = options.hardware.device
    folders = [path.parent for path in options.bundle.rglob(WEIGHTS_FILE)]
    networks = [Network.load(folder, "").to(device) for folder in folders]

    @torch.no_grad()
    def eager(paths: list[Path]) -> None:
        """Each network's own forward pass in timm, without even the prior token."""
        images = [Image.open(path).convert("RGB") for path in paths]
        for network in networks:
            pixels = torch.stack([torch.tensor(network.spec.preprocessing(one)) for one in images])
            model = network.body.vit if isinstance(network.body, ViTBody) else network.body
            network.outputs(model(network.normalise(pixels).contiguous())).logits.cpu()

    for count, size, repeats in ((1, (500, 375), 10), (64, (500, 375), 1), (4, (4000, 3000), 1)):
        paths = sorted(write_photos(options.folder / f"{count}", count, size).glob("*/*"))
        eager(paths[:1])
        ours = [partial(bundle.detect, paths) for bundle in bundles.values()]
        in_turns(1, *ours)  # Each back end prepares itself for a new size of batch.
        theirs, *times = in_turns(repeats * options.repeats, partial(eager, paths), *ours)
        for backend, mine in zip(bundles, times, strict=True):
            yield f"{count} of {size[0]} × {size[1]} pixels, {backend}", theirs, mine

"""Each back end on pixels in memory: the time of a first image, and then for 1,000 images."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness import Options, in_turns, seconds, write_weights
from pvit.networks.priors import load_prior
from pvit.networks.runner import Runner

SIZES = {"vit_small_patch14_dinov2": 112, "vit_base_patch14_dinov2": 112, "resnet50": 224}
COLUMNS = ("start", "1,000 images")


def run(options: Options) -> Iterator[tuple[str, float, float]]:
    for architecture, size in SIZES.items():
        weights = write_weights(options.folder, architecture)
        network = load_prior(f"timm/{architecture}", weights, size)
        rows = options.count(options.hardware.batch_size(size))
        images = torch.randint(256, (rows, size, size, 3), dtype=torch.uint8)
        style, starts, works = network.spec.preprocessing, [], []
        for backend in options.backends:
            runner = Runner({architecture: network}, replace(options.hardware, backend=backend))
            starts.append(seconds(partial(runner, {style: images[:1]})))
            works.append(partial(runner, {style: images}))
        in_turns(1, *works)
        times = in_turns(options.repeats, *works)
        for backend, start, time in zip(options.backends, starts, times, strict=True):
            yield f"{architecture}, {size} px, {backend}", start, 1000 * time / rows

"""From JPEG files to stored logits, against the peers' loop, in seconds for 1,000 images.

Our side is all of `pack` and `precompute-priors`, with building the network and compiling it. The
peers' side is the loop alone, at its best batch size and number of workers. On a CPU it is slow
and steady, so it gets only some of the images.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from benchmarks.harness import Comparison, Options, in_turns, seconds, write_photos, write_weights
from stages import pack, params, priors

# The images of our side at scale 1, and of the peers' side on a CPU.
IMAGES = {"vit_base_patch16_224": (480, 32), "resnet50": (1440, 64)}


def run(options: Options) -> Iterator[Comparison]:
    for architecture, (count, few) in IMAGES.items():
        count = options.count(count)
        weights, photos = write_inputs(options, architecture, count)
        rows = min(few, count) if options.hardware.device.type == "cpu" else count
        model = timm.create_model(architecture, checkpoint_path=weights).eval()
        theirs, batch, workers = _best_peer_loop(options, model, photos, rows)
        (mine,) = in_turns(options.repeats, partial(store, options, architecture, weights, photos))
        work = f"{architecture}, {count:,} images; theirs in batches of {batch}, {workers} workers"
        yield f"for 1,000: {work}", 1000 * theirs / rows, 1000 * mine / count


def write_inputs(options: Options, architecture: str, count: int) -> tuple[Path, Path]:
    """The weights, and the folder of photos."""
    photos = write_photos(options.folder / architecture, count, (500, 375))
    return write_weights(options.folder, architecture), photos


def _best_peer_loop(
    options: Options, model: torch.nn.Module, photos: Path, rows: int
) -> tuple[float, int, int]:
    """The least seconds for `rows` images, with the batch size and workers that gave them."""
    device, cores = options.hardware.device, os.cpu_count() or 1
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    data, model = ImageFolder(photos, transform), model.to(device)

    @torch.no_grad()
    def loop(batch: int, workers: int, rows: int) -> None:
        pinned = device.type == "cuda"
        loader = DataLoader(
            Subset(data, range(rows)), batch, num_workers=workers, pin_memory=pinned
        )
        logits = [model(images.to(device)).cpu() for images, _ in loader]
        torch.save(torch.cat(logits), options.folder / "logits.pt")

    if device.type == "cpu":
        trials = [(8, 0), (8, max(1, cores // 2)), (32, 0)]
    else:
        trials = [(64, cores // 2), (64, cores), (256, cores)]
    loop(*trials[0], min(rows, trials[0][0]))
    return min((seconds(partial(loop, *trial, rows)), *trial) for trial in trials)


def store(
    options: Options, architecture: str, weights: Path, photos: Path, backend: str = "auto"
) -> None:
    (flat := Path(tempfile.mkdtemp(dir=options.folder)) / "images").mkdir()
    for path in photos.glob("*/*"):  # Without labels, since random weights are right by chance.
        (flat / path.name).hardlink_to(path)
    settings = {
        "data": {"id": {"test": "images"}},
        "priors": {"prior": {"model": f"timm/{architecture}", "weights": str(weights)}},
        "runtime": options.runtime | {"backend": backend},
    }
    config = params.validate(settings, flat.parent)
    pack.run(config)
    priors.run(config)

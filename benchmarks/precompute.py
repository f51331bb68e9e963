"""From JPEG files to stored logits: against the peers' loop, and against the hardware's limit."""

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
from pvit.hardware import Hardware
from pvit.networks.priors import load_prior
from pvit.prefetch import prefetch
from pvit.preprocessing import prepare
from stages import pack, params, priors

IMAGES = {"vit_base_patch16_224": 160, "resnet50": 640}


def run(options: Options) -> Iterator[Comparison]:
    for architecture, count in IMAGES.items():
        yield from _compare(options, architecture, options.count(count))


def _compare(options: Options, architecture: str, count: int) -> Iterator[Comparison]:
    photos = write_photos(options.folder / architecture, count, (500, 375))
    weights = write_weights(options.folder, architecture)
    hardware = Hardware.choose(options.device)

    def peer_model() -> torch.nn.Module:
        return timm.create_model(architecture, checkpoint_path=weights).eval().to(hardware.device)

    @torch.no_grad()
    def peer_loop(model: torch.nn.Module, batch: int, workers: int, rows: int) -> None:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        data = Subset(ImageFolder(photos, transform), range(min(rows, count)))
        loader = DataLoader(data, batch, num_workers=workers, pin_memory=torch.cuda.is_available())
        logits = [model(images.to(hardware.device)).cpu() for images, _ in loader]
        torch.save(torch.cat(logits), options.folder / "logits.pt")

    def ours() -> None:
        (flat := Path(tempfile.mkdtemp(dir=options.folder)) / "images").mkdir()
        for path in photos.glob("*/*"):  # Without labels, since random weights are right by chance.
            (flat / path.name).hardlink_to(path)
        settings = {
            "data": {"id": {"test": "images"}},
            "priors": {"prior": {"model": f"timm/{architecture}", "weights": str(weights)}},
            "runtime": {"device": options.device},
        }
        config = params.validate(settings, flat.parent)
        pack.run(config)
        priors.run(config)

    network = load_prior(f"timm/{architecture}", weights).for_inference(hardware)
    style = network.spec.preprocessing
    pixels = torch.zeros(count, 224, 224, 3, dtype=torch.uint8, device=hardware.device)

    @torch.inference_mode()
    def forward() -> None:
        for batch in pixels.split(hardware.batch_size(224)):
            network(batch)

    def decode() -> None:
        for _ in prefetch(partial(prepare, wanted=[style]), photos.glob("*/*")):
            pass

    sizes, model = (8, 32) if hardware.device.type == "cpu" else (64, 256), peer_model()
    peer_loop(model, sizes[0], 0, sizes[0])
    cores = os.cpu_count() or 1
    trials = [(size, workers) for size in sizes for workers in sorted({0, cores // 2, cores})]
    # A short trial on a GPU would mostly time the workers' start.
    rows = max(sizes[-1], count // 10) if hardware.device.type == "cpu" else count
    best = min(
        trials, key=lambda trial: seconds(partial(peer_loop, model, trial[0], trial[1], rows))
    )
    theirs, mine, computing, decoding = in_turns(
        options.repeats, lambda: peer_loop(peer_model(), *best, count), ours, forward, decode
    )
    work = f"{architecture}, {count} images"
    yield f"{work}: the peers' loop (batch {best[0]}, {best[1]} workers)", theirs, mine
    yield f"{work}: the limit", max(computing, decoding), mine

"""Where a trained network looks, and how much of its attention the prior token takes."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from pvit.preprocessing import prepare
from stages.common.pages import jpeg_uri
from stages.report.galleries import SIDE
from stages.report.results import Results

COLOURS = colormaps["viridis"]
GRADIENT = ", ".join(to_hex(COLOURS(step / 8)) for step in range(9))
IMAGES_A_SIDE = 4


class Map(NamedTuple):
    source: str
    """`known`, or the name of an OOD set."""
    path: str
    image: str
    heat: str
    predicted: str
    prior_predicted: str
    strongest: float
    """The largest share of one patch, in percent."""
    token: float | None
    """The prior token's share, in percent, if the network has one."""


def attention_maps(results: Results, name: str) -> list[Map]:
    """Runs on the CPU in float32, so that the page does not depend on the device."""
    import torch

    from pvit.networks.vit import ViTBody

    network, prior = results.catalog.network(name), results.catalog.guide
    assert isinstance(network.body, ViTBody)
    preprocessing, maps = network.spec.preprocessing, []
    for split, row in _examples(results):
        path, _, data = results.catalog.split(split).image(row)
        pixels = prepare(data, [preprocessing])[preprocessing]
        chunk, place = results.catalog.split(split).locate(row)
        logits = results.catalog.store(prior, split).read("logits", chunk)[[place]]
        with torch.inference_mode():
            batch = network.normalise(torch.tensor(pixels)[None])
            patches, token = network.body.attention(batch, torch.tensor(logits))
        picture = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        maps.append(
            Map(
                source="known" if split == "test" else split.removeprefix("ood-"),
                path=path,
                image=jpeg_uri(picture),
                heat=jpeg_uri(_overlay(picture, patches[0].numpy())),
                predicted=results.class_name(name, split, row),
                prior_predicted=results.class_name(prior, split, row),
                strongest=100 * float(patches.max()),
                token=100 * float(token) if network.spec.token else None,
            )
        )
    return maps


def _examples(results: Results) -> list[tuple[str, int]]:
    """Rows drawn by the seed and not by score: some known, and some of each OOD set."""
    sets = results.scores.ood_sets
    counts = {"test": IMAGES_A_SIDE} | {
        f"ood-{n}": max(1, IMAGES_A_SIDE // len(sets)) for n in sets
    }
    random = np.random.default_rng(results.config.seed)
    return [
        (split, int(row))
        for split, count in counts.items()
        for row in random.permutation(results.catalog.split(split).rows)[:count]
    ]


def _overlay(picture: Image.Image, shares: np.ndarray) -> Image.Image:
    colours = COLOURS(shares / (shares.max() or 1), bytes=True)[..., :3]
    heat = Image.fromarray(colours).resize(picture.size, Image.Resampling.NEAREST)
    return Image.blend(picture.convert("L").convert("RGB"), heat, 0.75)

"""Turn a user's transform into a `Preprocessing`: as settings if those give the same pixels."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from pvit.errors import PvitError
from pvit.networks.probe import Transform, normalised, probe_image
from pvit.preprocessing import Preprocessing

UNCHANGED: dict[str, Any] = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def preprocessing_for(transform: Transform, example: Image.Image) -> Preprocessing:
    """`example` is an image that the transform and the model take, in colour or in grey."""
    first = torch.as_tensor(transform(example))
    probe = probe_image().resize(example.size).convert(example.mode)
    with torch.random.fork_rng(devices=[]):
        # A flip with a chance of one half escapes this once in a million times.
        once, *again = (torch.as_tensor(transform(probe)) for _ in range(21))
    if not all(torch.equal(once, each) for each in again):
        raise PvitError(
            "The transform is random, as in training. Give the one that you evaluate with, as "
            "`transform=`."
        )
    if example.mode == "RGB" and (read := _read(transform, example)):
        with suppress(Exception):  # The user's code may refuse a probe.
            if all(
                _agrees(read, transform, each) for each in (example, *_probes(transform, probe))
            ):
                return read
    size = min(max(first.shape[1:]), 4096)
    return Preprocessing(
        size=size,
        resize=size,
        interpolation="nearest",
        exact=True,
        transform_mode=example.mode,
        transform_shape=first.shape,
        **UNCHANGED,
    ).with_transform(transform)


def _probes(transform: Transform, probe: Image.Image) -> list[Image.Image]:
    """Wide, tall and small ones, unless the transform leaves every image at its own size."""
    others = [probe_image().resize(size) for size in ((1300, 940), (211, 317), (40, 33))]
    keeps_size = all(transform(each).shape[1:] == each.size[::-1] for each in others)
    return [probe] if keeps_size else others


def _steps(transform: Any) -> Iterator[Any]:
    for step in getattr(transform, "transforms", ()):
        yield from _steps(step)
    yield transform


def _read(transform: Transform, example: Image.Image) -> Preprocessing | None:
    """A guess from torchvision's Resize, CenterCrop and Normalize, or one of its presets."""
    style = UNCHANGED | {"interpolation": "bilinear"}
    resize = crop = None
    for step in _steps(transform):
        kind = type(step).__name__
        if kind in ("Resize", "ImageClassification"):
            resize = np.ravel(step.size if kind == "Resize" else step.resize_size)
            style["interpolation"] = getattr(step.interpolation, "value", step.interpolation)
        if kind in ("CenterCrop", "ImageClassification"):
            crop = np.ravel(step.size if kind == "CenterCrop" else step.crop_size)
        if kind in ("Normalize", "ImageClassification"):
            for name in ("mean", "std"):
                style[name] = np.resize(np.asarray(getattr(step, name), float), 3).tolist()
    # With no Resize, the model expects images of the example's size. Others are squashed to it.
    resize = np.array(example.size) if resize is None else resize
    try:
        size = (resize if crop is None else crop)[0]
        return Preprocessing(
            size=size, resize=resize[0], squash=len(resize) > 1, exact=True, **style
        )
    except ValueError:
        return None


def _agrees(read: Preprocessing, transform: Transform, image: Image.Image) -> bool:
    found, expected = normalised(read, image), torch.as_tensor(transform(image)).float()
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-5)

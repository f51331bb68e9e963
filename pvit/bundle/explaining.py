"""Why an image is unlike the known ones: its nearest training images, and a heat map."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pvit.bundle.detecting import Bundle
from pvit.bundle.patches import PatchReader
from pvit.bundle.results import Folders, HeatMap, Neighbour
from pvit.detectors.numerics import unit
from pvit.errors import PvitError
from pvit.images import UnreadableImage, decode
from pvit.inputs import decodable
from pvit.names import as_text
from pvit.prefetch import batched
from pvit.preprocessing import Prepared, prepare

NEIGHBOURS = 3
# One pass over the training features serves this many images, whose patches wait in memory.
IMAGES_AT_ONCE = 50
CACHED_NEIGHBOURS = 100
# The heat map's colours at no, half and full heat.
COLOURS = np.array([(120, 0, 160), (255, 40, 0), (255, 230, 40)])

_readers: WeakKeyDictionary[Bundle, PatchReader] = WeakKeyDictionary()


@dataclass(frozen=True)
class Training:
    """The training images, as far as they are at hand."""

    features: Iterable[Tensor]
    """The classifier's, in blocks of rows. They may be read several times."""
    describe: Callable[[int], tuple[str, str]]
    """A row's path and class."""
    image: Callable[[int], Any]
    """A row's image, or None."""

    @classmethod
    def of(cls, bundle: Bundle, train: Folders = ()) -> "Training":
        """The rows that the bundle holds, with their images from the folders `train`."""
        rows = bundle.require_rows("nearest").known
        names, labels = rows.names or [], rows.labels.tolist()
        folders = [train] if isinstance(train, str | os.PathLike) else list(train or ())

        def image(row: int) -> str | None:
            paths = (Path(folder, names[row]) for folder in folders)
            return next((str(path) for path in paths if path.is_file()), None)

        def describe(row: int) -> tuple[str, str]:
            return as_text(image(row) or names[row]), bundle.classes[labels[row]]

        if folders and not any(map(image, range(len(rows)))):
            raise PvitError(
                f"{folders[0]} is not the folder of the bundle's training images: it holds none "
                f"of them, such as {names[0]!r}."
            )
        return cls([rows.features[bundle.manifest.choice.classifier].float()], describe, image)


class Explainer:
    """Compares images with the training images, in the network that gives their class."""

    def __init__(self, bundle: Bundle, training: Training) -> None:
        if bundle not in _readers:
            network = bundle.networks[bundle.manifest.choice.classifier]
            prior = bundle.networks[str(network.spec.prior)] if network.spec.token else None
            _readers[bundle] = PatchReader(network, prior, bundle.hardware)
        self.reader, self.training = _readers[bundle], training
        self.patches_of = lru_cache(CACHED_NEIGHBOURS)(self._patches_of)

    def explain(self, images: Iterable[Any], count: int = NEIGHBOURS) -> Iterator["Explanation"]:
        for batch in batched(map(self._read, images), IMAGES_AT_ONCE):
            found = _nearest(torch.stack([each[0] for each in batch]), self.training, count)
            for (_, *image), *nearest in zip(batch, *found, strict=True):
                yield Explanation(self, *image, *nearest)

    def _read(self, image: Any) -> tuple[Tensor, Prepared, float, Tensor | None]:
        image = decodable(image)
        pixels = prepare(image, self.reader.preprocessings)
        width, height = decode(image, 64).size
        features, patches = self.reader.read(pixels)
        return features, pixels, width / height, patches

    def _patches_of(self, row: int) -> Tensor | None:
        """A training image's patches (P, D), of unit length."""
        if (image := self.training.image(row)) is None:
            return None
        try:
            _, patches = self.reader.read(prepare(image, self.reader.preprocessings))
        except UnreadableImage:
            return None
        return None if patches is None else unit(patches.flatten(0, 1))


@dataclass
class Explanation:
    explainer: Explainer
    pixels: Prepared
    aspect: float
    """The image's width over its height."""
    patches: Tensor | None
    cosines: Tensor
    rows: Tensor
    features: Tensor
    """These three are the nearest training images', nearest first."""

    @cached_property
    def neighbours(self) -> list[Neighbour]:
        pairs = zip(self.rows.tolist(), self.cosines.tolist(), strict=True)
        return [Neighbour(*self.explainer.training.describe(row), cosine) for row, cosine in pairs]

    def heat_map(self) -> HeatMap | None:
        """None for a network without patches.

        With the nearest training images at hand, a patch gets `1 − cos` to the likest of their
        patches, wherever that lies. Without them it gets `PatchReader.pull` to their features.
        """
        if self.patches is None:
            return None
        found = map(self.explainer.patches_of, self.rows.tolist())
        if known := [each for each in found if each is not None]:
            cosines = unit(self.patches.flatten(0, 1)) @ torch.cat(known).T
            values = (1 - cosines.amax(dim=1)).view(self.patches.shape[:2])
        else:
            values = self.explainer.reader.pull(self.pixels, self.features.mean(dim=0))
        preprocessing = self.explainer.reader.preprocessings[0]
        picture = _drawn(self.pixels[preprocessing], values.numpy())
        if preprocessing.squash:
            shares = min(self.aspect, 1), min(1 / self.aspect, 1)
            width, height = (max(1, round(picture.width * share)) for share in shares)
            picture = picture.resize((width, height))
        return HeatMap(values.numpy(), picture, bool(known))


def _nearest(features: Tensor, training: Training, count: int) -> Sequence[Tensor]:
    """The cosines and rows (N, count) and unit features (N, count, D) of the nearest rows."""
    queries, start = unit(features), 0
    each = torch.arange(len(queries))[:, None]
    best: list[Tensor] = []
    for block in map(unit, training.features):
        cosines, rows = (queries @ block.T).topk(min(count, len(block)))
        found = [cosines, rows + start, block[rows]]
        found = [torch.cat(pair, dim=1) for pair in zip(best, found, strict=False)] or found
        kept = found[0].topk(min(count, found[0].shape[1])).indices
        best, start = [part[each, kept] for part in found], start + len(block)
    return best


def _drawn(pixels: np.ndarray, values: np.ndarray) -> Image.Image:
    """The network's input in grey, coloured from the median patch up to the highest."""
    grey = pixels.mean(axis=2)
    if pixels.dtype != np.uint8:  # A user's own transform gives any range.
        grey = 255 * (grey - grey.min()) / (np.ptp(grey) or 1)
    above = np.maximum(values - np.median(values), 0)
    scaled = Image.fromarray((above / (above.max() or 1)).astype(np.float32))
    heat = np.asarray(scaled.resize(grey.shape[::-1], Image.Resampling.BICUBIC)).clip(0, 1)
    colours = np.dstack([np.interp(heat, (0, 0.5, 1), channel) for channel in COLOURS.T])
    cover = 0.75 * heat[..., None]
    return Image.fromarray(((1 - cover) * grey[..., None] + cover * colours).astype(np.uint8))

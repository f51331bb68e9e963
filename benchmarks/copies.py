"""The search for copies at two sizes, to show that its time grows with the number of images."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import Options, scene, seconds
from pvit.copies import find_copies

COLUMNS = ("in all", "per 1,000 images", "% of copies found", "images wrongly joined")
COPY_EVERY = 10


def run(options: Options) -> Iterator[tuple[str, float, float, float, float]]:
    for count in (options.count(10_000), options.count(100_000)):
        yield f"{count:,} images of 96 px", *_measure(count)


def _measure(count: int) -> tuple[float, float, float, float]:
    """Every tenth image is the one before it: cropped, mirrored and saved again."""
    sources = np.arange(count) - (np.arange(count) % COPY_EVERY == 1)
    files = [_file(source, source != number) for number, source in enumerate(sources)]
    found: list[np.ndarray] = []
    time = seconds(lambda: found.append(find_copies(files, [""] * count)[0]))
    groups, is_copy = found[0], sources != np.arange(count)
    joined = np.unique([groups, sources], axis=1).shape[1] - len(np.unique(groups))
    return time, 1000 * time / count, 100 * np.mean((groups == groups[sources])[is_copy]), joined


def _file(seed: int, altered: bool) -> bytes:
    image, file = scene(seed, (96, 96)), io.BytesIO()
    if altered:
        image = ImageOps.mirror(image.resize(image.size, Image.Resampling.BICUBIC, (3, 8, 89, 94)))
    image.save(file, "JPEG", quality=80)
    return file.getvalue()

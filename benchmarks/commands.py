"""Every command and the Python API, on a tiny input and two large ones.

The network is a tiny ViT, so that all the work around it shows. Each figure is one cold run.
At scale 1, "many" is 100,000 images in 1,000 classes.
"""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import pvit
from benchmarks.harness import PIPELINE, Options, seconds, write_photos, write_weights

COLUMNS = ("200 small files", "200 of 12 megapixels", "many small files")
STAGES = ("pack", "precompute-priors", "train", "score", "report", "bundle")


def run(options: Options) -> Iterator[tuple[str, float, float, float]]:
    folder = options.folder
    prior = f"test_vit@{write_weights(folder, 'test_vit', num_classes=0, img_size=32)}"
    unknown = write_photos(folder / "unknown", 100, (32, 32))
    inputs = (
        _write_patterns(folder / "tiny", 200, 4),
        write_photos(folder / "photos", 200, (4000, 3000)),
        _write_patterns(folder / "many", options.count(100_000), max(4, options.count(1000))),
    )
    tiny, photos, many = (_time(images, unknown, prior, options.device) for images in inputs)
    for work in tiny:
        yield work, tiny[work], photos[work], many[work]


def _time(images: Path, unknown: Path, prior: str, device: str) -> dict[str, float]:
    (root := images.with_name(f"{images.name}-workspace")).mkdir()
    settings = [
        "image_size=32",
        "train.epochs=1",
        "train.batch_size=64",
        f"runtime.device={device}",
    ]
    init = ["init", ".", f"--train={images}", f"--ood=photos={unknown}", f"--prior={prior}"]
    commands = [
        [*init, *(f"--set={each}" for each in settings)],
        *([stage] for stage in STAGES),
        ["detect", "artifacts/bundle", str(images), "--output=verdicts.csv", f"--device={device}"],
        ["scan", "artifacts/bundle", str(images), "--output=groups.csv", f"--device={device}"],
        ["teach", "artifacts/bundle", f"--unknown={unknown}", "--output=new", f"--device={device}"],
    ]

    def call(words: list[str]) -> float:
        command = partial(subprocess.run, cwd=root, check=True, stdout=subprocess.DEVNULL)
        return seconds(partial(command, [PIPELINE, *words]))

    figures = {f"pipeline {words[0]}": call(words) for words in commands}
    figures["the stages again, with nothing to do"] = sum(call([stage]) for stage in STAGES)
    load, paths = partial(pvit.load, root / "artifacts/bundle", device), list(images.glob("*/*"))
    detector = load()
    figures["pvit.load"] = seconds(load)
    figures["Bundle.detect"] = seconds(partial(detector.detect, paths))
    figures["Bundle.scan"] = seconds(partial(detector.scan, paths))
    fit = partial(pvit.fit, images, priors=prior, image_size=32, device=device)
    figures["pvit.fit"] = seconds(fit)
    return figures


def _write_patterns(folder: Path, count: int, classes: int) -> Path:
    """32 px JPEGs: each class is a grid of colours, under noise."""
    random = np.random.default_rng(0)
    grids = random.uniform(0, 255, (classes, 4, 4, 3)).repeat(8, axis=1).repeat(8, axis=2)
    for number in range(count):
        pixels = grids[number % classes] + random.normal(0, 40, (32, 32, 3))
        path = folder / f"class{number % classes}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return folder

"""Timing in turns, and the generated inputs that the benchmarks share."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import timm
import torch
import typer
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images

from pvit.errors import PvitError
from pvit.hardware import Hardware
from pvit.prefetch import prefetch

PIPELINE = str(Path(sys.executable).with_name("pipeline"))

Comparison = tuple[str, float, float]
"""What was compared, the other side's figure, and ours."""


@dataclass(frozen=True)
class Options:
    folder: Path
    """Scratch space, deleted afterwards."""
    device: str
    scale: float
    repeats: int
    bundle: Path
    precision: str = "auto"
    """Of our side. The other side computes in float32."""

    @property
    def hardware(self) -> Hardware:
        return Hardware.choose(self.device, self.precision)

    @property
    def runtime(self) -> dict[str, str]:
        """The `runtime` section of a workspace's settings."""
        return {"device": self.device, "precision": self.precision}

    @property
    def backends(self) -> list[str]:
        """Those that can run networks on this device."""
        compiles = self.hardware.device.type == "cpu" and find_spec("openvino")
        return ["torch", "openvino"] if compiles else ["torch"]

    def count(self, at_scale_one: int) -> int:
        return max(1, round(self.scale * at_scale_one))


def run_command(main: Callable[..., None]) -> None:
    """Call `main` with the command line's arguments. A user's fault gives no traceback."""
    if sys.platform == "linux":  # Else each of the peers' DataLoader workers imports torch anew.
        multiprocessing.set_start_method("fork", force=True)
    try:
        typer.run(main)
    except PvitError as error:
        sys.exit(f"Error: {error}")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def in_turns(repeats: int, *works: Callable[[], object]) -> list[float]:
    """The median seconds of each. Taking turns spreads the machine's moods over all of them."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@cache
def _photographs() -> list[Image.Image]:
    return [Image.fromarray(array) for array in load_sample_images().images]


def scene(seed: int, size: tuple[int, int]) -> Image.Image:
    """A collage of 48 pieces of scikit-learn's two photographs. No two seeds give near-copies."""
    random, image = np.random.default_rng(seed), Image.new("RGB", size, "grey")
    for _ in range(48):
        left, top, side = random.uniform((0, 0, 30), (520, 300, 120))
        width, height = np.ceil(random.uniform(0.15, 0.4, 2) * size).astype(int).tolist()
        box = (left, top, left + side, top + side)
        piece = _photographs()[random.integers(2)].resize(
            (width, height), Image.Resampling.NEAREST, box
        )
        x, y = (random.uniform(-0.15, 0.9, 2) * size).astype(int).tolist()
        image.paste(piece, (x, y))
    return image


def write_photos(folder: Path, count: int, size: tuple[int, int], classes: int = 4) -> Path:
    """Distinct JPEG files, in class folders."""

    def write(number: int) -> None:
        path = folder / f"class{number % classes}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene(number, size).save(path, quality=90)

    list(prefetch(write, range(count)))
    return folder


def write_weights(folder: Path, architecture: str, **arguments: int) -> Path:
    """Random weights cost as much to run as trained ones, and need no download."""
    path = folder / f"{architecture}.safetensors"
    save_file(timm.create_model(architecture, **arguments).state_dict(), path)
    return path

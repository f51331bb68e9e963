"""Load a bundle from its folder."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pvit.bundle.detecting import Bundle, hardware_for
from pvit.bundle.format import CALIBRATION_FILE, DETECTOR_FILE, REMEDY, ROWS_FILE, BundleManifest
from pvit.bundle.lessons import Lessons
from pvit.bundle.rows import Kept
from pvit.bundle.writing import Contents
from pvit.combination import Combination
from pvit.manifest import StaleError
from pvit.networks.factories import Factories
from pvit.networks.network import Network


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    factories: Factories | None = None,
    backend: str = "auto",
) -> Bundle:
    """Load what `Bundle.save` or `pipeline bundle` wrote, offline, after checking every file.

    `precision` is `auto`, `float32` or `bfloat16`, and `backend` is `auto`, `torch` or `openvino`.
    A prior or a detector of the user's own is built only by the function or class that
    `factories` holds under its name.
    """
    folder = Path(path)
    manifest = BundleManifest.open(folder)
    try:
        # Building a model draws weights, which must not move the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            networks = {
                name: Network.load(folder / inner, REMEDY, factories)
                for name, inner in manifest.folders.items()
            }
            state = _read(folder / DETECTOR_FILE)
            detector = Combination.from_state(manifest.choice, state, factories)
        calibration = _read(folder / CALIBRATION_FILE).get("scores", torch.empty(0))
        kept, lessons = read_rows(folder, manifest)
    except SafetensorError:
        raise StaleError(folder, "holds a file that is no safetensors file", REMEDY) from None
    classes = networks[manifest.choice.classifier].spec.classes
    listed = manifest.classes[: len(classes)] if manifest.taught else manifest.classes
    if calibration.shape != (manifest.calibration_images,) or classes != listed:
        raise StaleError(folder, "does not hold what its manifest says", REMEDY)
    contents = Contents(manifest, detector, calibration, kept, lessons)
    return Bundle(contents, networks, hardware_for(networks, device, precision, backend))


def read_rows(folder: Path, manifest: BundleManifest) -> tuple[Kept | None, Lessons | None]:
    if not manifest.has_rows:
        return None, None
    state = _read(folder / ROWS_FILE)
    try:
        kept = Kept.from_state(state, manifest.choice.networks)
        return kept, Lessons.from_state(state, kept) if len(kept.examples) else None
    except KeyError:
        raise StaleError(folder, "does not hold what its manifest says", REMEDY) from None


def _read(path: Path) -> dict[str, Tensor]:
    """Copies, since a mapped file could be overwritten under a running service."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}

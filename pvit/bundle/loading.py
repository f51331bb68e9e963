"""Load a bundle from its folder."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pvit.bundle.detecting import Bundle, hardware_for
from pvit.bundle.format import CALIBRATION_FILE, DETECTOR_FILE, REMEDY, BundleManifest
from pvit.combination import Combination
from pvit.manifest import StaleError
from pvit.networks.factories import Factories
from pvit.networks.network import Network


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    precision: str = "auto",
    factories: Factories | None = None,
) -> Bundle:
    """Load what `Bundle.save` or `pipeline bundle` wrote, offline, after checking every file.

    `precision` is `auto`, `float32` or `bfloat16`. A prior or a detector of the user's own is
    built only by the function or class that `factories` holds under its name.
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
    except SafetensorError:
        raise StaleError(folder, "holds a file that is no safetensors file", REMEDY) from None
    classes = networks[manifest.choice.classifier].spec.classes
    if calibration.shape != (manifest.calibration_images,) or classes != manifest.classes:
        raise StaleError(folder, "does not hold what its manifest says", REMEDY)
    return Bundle(
        manifest, networks, detector, calibration, hardware_for(networks, device, precision)
    )


def _read(path: Path) -> dict[str, Tensor]:
    """Copies, since a mapped file could be overwritten under a running service."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}

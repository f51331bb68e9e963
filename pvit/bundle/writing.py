"""Write a bundle's folder."""

from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from pvit.bundle.format import CALIBRATION_FILE, DETECTOR_FILE, BundleManifest, digests
from pvit.combination import Combination


def write_bundle(
    folder: Path,
    manifest: BundleManifest,
    detector: Combination,
    calibration: Tensor,
    save_network: Callable[[str, Path], object],
) -> BundleManifest:
    """Fill a new folder. Returns the manifest as written, with the files' digests.

    `save_network(name, target)` writes one network's folder, as `Network.save` does.
    """
    for name, inner in manifest.folders.items():
        save_network(name, folder / inner)
    (folder / DETECTOR_FILE).write_bytes(save(detector.state()))
    (folder / CALIBRATION_FILE).write_bytes(save({"scores": calibration}))
    manifest = manifest.model_copy(update={"files": digests(folder, len(manifest.networks))})
    manifest.write(folder)
    return manifest

"""Write a bundle's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save
from torch import Tensor

from pvit.bundle.format import CALIBRATION_FILE, DETECTOR_FILE, ROWS_FILE, BundleManifest, digests
from pvit.bundle.lessons import Lessons
from pvit.bundle.rows import Kept
from pvit.combination import Combination
from pvit.errors import PvitError
from pvit.files import check_parents
from pvit.networks.spec import WEIGHTS_FILE


class Contents(NamedTuple):
    """All that a bundle holds besides its networks."""

    manifest: BundleManifest
    detector: Combination
    calibration: Tensor
    """The calibration images' scores after any lessons, ascending."""
    kept: Kept | None = None
    lessons: Lessons | None = None


def check_replaceable(folder: Path) -> None:
    """Raise unless the folder is new, empty, or holds a bundle's files and nothing else."""
    check_parents(folder)
    if Path.cwd().is_relative_to(folder):
        raise PvitError(f"{folder} holds the current folder, and is not replaced. Give a new name.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        manifest = BundleManifest.read(folder, "")
        weights = (f"{inner.as_posix()}/{WEIGHTS_FILE}" for inner in manifest.folders.values())
        own = {manifest.FILE, *manifest.files, *weights}
    except PvitError:
        own = set()
    files = (path for path in folder.rglob("*") if not (path.is_dir() or path.name == ".DS_Store"))
    if not own or any(path.relative_to(folder).as_posix() not in own for path in files):
        raise PvitError(f"{folder} holds more than a bundle, and is not replaced. Give a new name.")


def write_bundle(
    folder: Path,
    contents: Contents,
    save_network: Callable[[str, Path], object],
) -> BundleManifest:
    """Fill a new folder. Returns the manifest as written, with the files' digests.

    `save_network(name, target)` writes one network's folder, as `Network.save` does.
    """
    manifest, detector, calibration, kept, lessons = contents
    for name, inner in manifest.folders.items():
        save_network(name, folder / inner)
    (folder / DETECTOR_FILE).write_bytes(save(detector.state()))
    (folder / CALIBRATION_FILE).write_bytes(save({"scores": calibration}))
    if kept:
        (folder / ROWS_FILE).write_bytes(save(kept.state() | (lessons.state() if lessons else {})))
    manifest = manifest.model_copy(update={"files": digests(folder, manifest)})
    manifest.write(folder)
    return manifest

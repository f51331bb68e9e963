"""What a workspace keeps beside a network for the choice of a detector."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from pvit.files import file_digest
from pvit.manifest import check_file

FILE = "rehearsal.safetensors"
FAR = "far"
"""The key of a prior's features of the far images. A trained network has its folds' scores."""


def write_rehearsal(folder: Path, arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the digest, for the network's manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    contiguous = {key: np.ascontiguousarray(values) for key, values in arrays.items()}
    (folder / FILE).write_bytes(save(contiguous))
    return file_digest(folder / FILE)


def read_rehearsal(folder: Path, digest: str | None, remedy: str) -> dict[str, np.ndarray]:
    if digest is None:
        return {}
    check_file(folder / FILE, digest, remedy)
    return load((folder / FILE).read_bytes())

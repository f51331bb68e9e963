"""What a caller may hand to a bundle: one image, many, or a folder; arrays in any channel order."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from pvit.errors import PvitError
from pvit.folders import walk
from pvit.prefetch import batched

type ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor

CHANNELS = (1, 3, 4)
# Undecoded images wait in memory, several batches at a time, so large ones make smaller batches.
BATCH_BYTES = 32 * 2**20


class Unlisted(NamedTuple):
    """A subfolder that could not be opened. It gets one `error` result."""

    path: str
    cause: str


def is_single(images: Any) -> bool:
    """Many images are a folder, an array of four dimensions or of paths, or any collection."""
    if is_folder(images):
        return False
    if _holds_objects(images):
        return images.ndim == 0
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim != 4
    whole = isinstance(images, str | bytes | bytearray | memoryview | io.IOBase)
    return whole or not isinstance(images, Iterable)


def each_image(images: Any) -> Any:
    """An iterable of single images."""
    if is_folder(images):
        return _in_folder(os.fspath(images))
    if _holds_objects(images):
        return images.ravel().tolist()
    if hasattr(images, "columns"):  # Iterating over a data frame gives its columns' names.
        raise PvitError("Give the column of a table that holds the images, not the whole table.")
    return [images] if is_single(images) else images


def is_folder(images: Any) -> bool:
    # Path would take empty text for the current folder.
    return isinstance(images, str | os.PathLike) and os.path.isdir(images)  # noqa: PTH112


def _holds_objects(images: Any) -> bool:
    """Whether it is an array of text or of Python objects, and so not of pixels."""
    return isinstance(images, np.ndarray) and images.dtype.kind in "USTO"


def _in_folder(folder: str) -> Iterator[str | Unlisted]:
    for entry in walk(Path(folder), folder):
        if entry.kind == "image":
            path = os.path.join(folder, entry.name)  # noqa: PTH118 - Keeps the caller's spelling.
            yield Unlisted(path, entry.error) if entry.error else path


def path_of(image: Any) -> str | None:
    """The file that an image was given as, or opened from."""
    name = getattr(image, "filename", None) if isinstance(image, Image.Image) else image
    return (os.fsdecode(name) or None) if isinstance(name, str | os.PathLike) else None


def batches(images: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of at most `size` images, in the forms that the decoder takes."""
    return batched(map(decodable, images), size, _bytes_held, BATCH_BYTES)


def decodable(image: Any) -> Any:
    """Arrays become (H, W, C). They are copied, since a camera's driver may reuse its buffer.

    Where both ends could be the channels, a tensor has them first and a NumPy array last.
    """
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray | Tensor):
        return image
    first = image.ndim == 3 and image.shape[0] in CHANNELS
    if isinstance(image, Tensor):
        # NumPy has no bfloat16. The decoder refuses floats of any width.
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    else:
        first = first and image.shape[2] not in CHANNELS
    return np.array(image.transpose(1, 2, 0) if first else image, order="C")


def _bytes_held(image: Any) -> int:
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)

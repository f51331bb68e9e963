"""The one decoder, so that packing, training and detection see the same pixels."""

import io
import os
import stat
import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile

from pvit.errors import PvitError
from pvit.formats import DICOM, FORMATS, format_of, is_dicom, refusal

MAX_PIXELS = 200_000_000
MAX_FILE_BYTES = 512 * 2**20
TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
BACKGROUND = (255, 255, 255)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A caller's lazily opened image has one file position, whichever threads it is handed to.
_CALLERS_FILE = threading.Lock()


class UnreadableImage(PvitError):
    """An image that gives no pixels. The message is the cause, without the file's name."""


def decode(
    image: bytes | str | os.PathLike | Image.Image | np.ndarray, side: int | None = None
) -> Image.Image:
    """The upright 8-bit RGB image, with transparency composited on white.

    Arrays are uint8 of shape (H, W) or (H, W, C) with 1, 3 or 4 channels. With `side`, a JPEG may
    be decoded at 1/2, 1/4 or 1/8 of its size, as long as its shorter side keeps that many pixels.
    """
    try:
        if isinstance(image, np.ndarray):
            return _to_rgb(_from_array(image))
        if isinstance(image, Image.Image):
            return _from_pillow(image, side)
        if isinstance(image, str | os.PathLike):
            return _from_bytes(read_file(Path(image)), side)
        if isinstance(image, bytes):
            return _from_bytes(image, side)
    except UnreadableImage:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen kinds for a damaged file.
        cause = str(error).strip() or type(error).__name__
        raise UnreadableImage(f"cannot be decoded: {cause}") from error
    raise UnreadableImage(
        f"expected a path, bytes, a PIL image or a uint8 array, not {type(image).__name__}"
    )


def read_file(path: Path) -> bytes:
    """The bytes of an image file within the size limit. A pipe or a device is never opened."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImage("a folder" if path.is_dir() else "not a regular file")
        if cause := refusal(path.name):
            raise UnreadableImage(cause)
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableImage(TOO_LARGE)
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from error
    except ValueError as error:
        raise UnreadableImage("not a valid file name") from error


def image_format(data: bytes) -> str:
    """The key of FORMATS that the first bytes show, whatever the file is called."""
    if not data:
        raise UnreadableImage("empty file")
    if name := format_of(data):
        return name
    if is_dicom(data):
        raise UnreadableImage(DICOM)
    raise UnreadableImage(f"not an image in a known format ({', '.join(FORMATS)})")


def _from_bytes(data: bytes, side: int | None) -> Image.Image:
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableImage(TOO_LARGE)
    name = image_format(data)
    if name == "HEIC":
        return _from_heic(data)
    # Image.open would apply Pillow's process-wide pixel limit in place of ours.
    image = Image.OPEN[name][0](io.BytesIO(data), "")
    _check_size(*image.size)
    if side:
        image.draft(None, (side, side))
    image.load()
    return _to_rgb(image)


def _from_heic(data: bytes) -> Image.Image:
    """The main image, which libheif turns upright. No opener is added to the caller's Pillow."""
    import pi_heif

    file = pi_heif.open_heif(io.BytesIO(data))
    _check_size(*file.size)
    return _to_rgb(file.to_pillow())


def _from_pillow(image: Image.Image, side: int | None) -> Image.Image:
    _check_size(*image.size)
    with _CALLERS_FILE:
        data = _unread_bytes(image)
        if data is None:
            image.load()
    if data is not None:
        return _from_bytes(data, side)
    own = image.copy()
    own.format = image.format
    return _to_rgb(own)


def _unread_bytes(image: Image.Image) -> bytes | None:
    """The file behind an image that was opened and nothing more, to decode it as its path is."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile):
        return None
    if image.fp is None or image.fp.closed:
        raise UnreadableImage("its file was closed before the pixels were loaded")
    if image.tell() or image.decoderconfig:
        return None
    position = image.fp.tell()
    size = image.fp.seek(0, os.SEEK_END)
    image.fp.seek(0)
    data = image.fp.read(min(size, MAX_FILE_BYTES + 1))
    image.fp.seek(position)
    return data


def _from_array(array: np.ndarray) -> Image.Image:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not shaped:
        raise UnreadableImage(
            "an array must be uint8 of shape (H, W) or (H, W, C) with 1, 3 or 4 channels, "
            f"not {array.dtype} of shape {array.shape}"
        )
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise UnreadableImage("has no pixels")
    if width * height > MAX_PIXELS:
        raise UnreadableImage(
            f"{width} x {height} pixels is past the limit of {MAX_PIXELS // 10**6} megapixels"
        )


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert a loaded image that is ours to change."""
    turn = _turn(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = _high_bytes(image)
    elif image.mode in ("I", "F"):
        raise UnreadableImage("float or 32-bit pixels have no fixed range; save as 8 or 16 bits")
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, BACKGROUND)
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # Without the old orientation tag, decoding it again changes nothing.
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata is no reason to lose sound pixels.
        return None


def _high_bytes(image: Image.Image) -> Image.Image:
    """16-bit grey as 8-bit, the way Pillow reads 16-bit colour. `convert` would clip it."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = BACKGROUND[0]
    return Image.fromarray(grey)

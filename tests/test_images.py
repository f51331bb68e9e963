import io
import os
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import posix_only
from PIL import Image

from pvit.images import MAX_FILE_BYTES, UnreadableImage, decode

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
WHITE = [255, 255, 255]
# 96 x 64, red on the left and blue on the right, to be turned clockwise. pi-heif cannot encode.
HEIC = (Path(__file__).parent / "data" / "turned.heic").read_bytes()


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        stream, kind, **options
    )
    return stream.getvalue()


def rgb(grey):
    return np.stack([grey] * 3, axis=-1)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture(params=["bytes", "path", "opened", "loaded"])
def read(request, tmp_path):
    """Decodes a file's bytes, handed over in each of the ways that a caller can."""

    def read(data):
        given = data
        if request.param == "path":
            given = tmp_path / "é #1.v2.JPEG"
            given.write_bytes(data)
        elif request.param != "bytes":
            given = Image.open(io.BytesIO(data))
            if request.param == "loaded":
                given.load()
        image = decode(given)
        assert image.mode == "RGB"
        return np.asarray(image)

    return read


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "TGA"])
def test_lossless_formats_keep_their_pixels(read, kind):
    assert np.array_equal(read(encoded(PIXELS, kind, lossless=True)), PIXELS)


def test_grey_palette_and_cmyk_are_their_rgb_equivalent(read):
    assert np.array_equal(read(encoded(GREY)), rgb(GREY))
    palette = Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 200, 100, 0])
    palette.putpixel((1, 0), 1)
    assert read(encoded(palette)).tolist() == [[[10, 20, 30], [200, 100, 0]]]
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for kind in ("TIFF", "JPEG"):
        assert np.allclose(read(encoded(red, kind)), [255, 0, 0], atol=2)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_16_bit_grey_is_scaled_and_not_clipped(read, kind, dtype):
    deep = (GREY.astype(np.uint16) * 257).astype(dtype)
    assert np.array_equal(read(encoded(deep, kind)), rgb(GREY))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_float_and_32_bit_are_refused(read, dtype):
    with pytest.raises(UnreadableImage, match="float or 32-bit"):
        read(encoded(GREY.astype(dtype), "TIFF"))


def test_transparency_is_composited_on_white(read):
    layer = np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [1, 2, 3, 255]]], np.uint8)
    assert read(encoded(layer)).tolist() == [[WHITE, [127] * 3, [1, 2, 3]]]
    assert read(encoded(layer[..., 2:].copy())).tolist() == [[WHITE, [127] * 3, [3] * 3]]
    keyed = np.array([[0, 7]], np.uint8)
    for image in (keyed, Image.fromarray(keyed).convert("P"), keyed.astype(np.uint16) * 257):
        assert read(encoded(image, transparency=0)).tolist() == [[WHITE, [7] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_every_exif_orientation_gives_the_upright_image(read, kind):
    across = PIXELS.transpose(1, 0, 2)
    stored = {
        1: PIXELS,
        2: PIXELS[:, ::-1],
        3: PIXELS[::-1, ::-1],
        4: PIXELS[::-1],
        5: across,
        6: np.rot90(PIXELS),
        7: across[::-1, ::-1],
        8: np.rot90(PIXELS, -1),
    }
    for orientation, pixels in stored.items():
        data = encoded(pixels, kind, exif=oriented(orientation), lossless=True)
        assert np.array_equal(read(data), PIXELS), orientation


def test_a_jpeg_is_turned_once_and_the_callers_image_stays_as_it_was():
    given = Image.open(io.BytesIO(encoded(Image.new("RGB", (64, 32)), "JPEG", exif=oriented(6))))
    assert decode(given, side=8).size == (8, 16)
    given.load()
    assert decode(decode(given)).size == (32, 64)
    assert (given.size, given.getexif()[0x0112]) == ((64, 32), 6)
    plain = Image.fromarray(PIXELS)
    decode(plain).paste(0, (0, 0, 8, 6))
    assert np.array_equal(plain, PIXELS)


def test_a_heic_photo_is_upright_and_within_the_pixel_limit(monkeypatch):
    image = decode(HEIC)
    assert image.size == (64, 96)
    assert np.allclose(np.asarray(image)[[5, 90], 5], [[255, 0, 0], [0, 0, 255]], atol=3)
    monkeypatch.setattr("pvit.images.MAX_PIXELS", 100)
    with pytest.raises(UnreadableImage, match="past the limit"):
        decode(HEIC)


def test_damaged_exif_does_not_lose_the_image():
    assert np.array_equal(decode(encoded(PIXELS, exif=b"Exif\0\0no TIFF header")), PIXELS)


@pytest.mark.parametrize("size", [(1, 1), (10_000, 3)])
def test_extreme_shapes(read, size):
    pixels = read(encoded(Image.new("RGB", size, (5, 6, 7))))
    assert pixels.shape == (size[1], size[0], 3)
    assert (pixels == [5, 6, 7]).all()


def test_reduced_decoding_keeps_the_shorter_side():
    data = encoded(Image.new("RGB", (800, 400)), "JPEG")
    sizes = [decode(data, side).size for side in (None, 201, 200, 100, 1)]
    assert sizes == [(800, 400), (800, 400), (400, 200), (200, 100), (100, 50)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "cannot be decoded"),
        (HEIC[:-20], "cannot be decoded"),
        (encoded(PIXELS, "JPEG2000")[:-40], "cannot be decoded"),
        (encoded(PIXELS, "TGA")[:60], "truncated"),
        (bytes(128) + b"DICM", "DICOM"),
        (encoded(PIXELS)[:100], "truncated"),
        (encoded(PIXELS, "JPEG")[:-20], "truncated"),
        (encoded(PIXELS, "JPEG")[:30], "cannot be decoded"),
    ],
    ids=[
        "empty",
        "html",
        "eps",
        "heic",
        "cut heic",
        "cut jp2",
        "cut tga",
        "dicom",
        "cut png",
        "cut jpeg",
        "cut header",
    ],
)
def test_a_bad_file_names_its_fault(data, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(data, side=1)


@posix_only
def test_bad_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as stream:
        stream.truncate(MAX_FILE_BYTES + 1)
    for name, cause in {"none": "No such", "pipe": "regular", "huge": "512 MiB"}.items():
        with pytest.raises(UnreadableImage, match=cause):
            decode(tmp_path / name)


def test_the_pixel_limit_is_read_from_the_header():
    data = encoded(GREY)
    header = b"IHDR" + struct.pack(">II", 20_000, 10_001) + data[24:29]
    claimed = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UnreadableImage, match=r"20000 x 10001 .* 200 megapixels"):
        decode(claimed)


def test_pillows_own_limit_neither_applies_nor_changes(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    with warnings.catch_warnings(action="error"):
        assert decode(encoded(PIXELS)).size == (8, 6)
    assert Image.MAX_IMAGE_PIXELS == 4


def test_arrays():
    opaque = np.dstack([PIXELS, np.full_like(GREY, 255)])
    assert np.array_equal(decode(opaque), PIXELS)
    assert np.array_equal(decode(PIXELS[:, ::-1]), PIXELS[:, ::-1])
    assert np.array_equal(decode(GREY), rgb(GREY))
    assert np.array_equal(decode(GREY[..., None]), rgb(GREY))
    for wrong in (PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS[None], PIXELS[..., :2], [[1]]):
        with pytest.raises(UnreadableImage, match="uint8"):
            decode(wrong)
    with pytest.raises(UnreadableImage, match="no pixels"):
        decode(PIXELS[:0])


def test_threads_may_share_one_opened_image():
    given = Image.open(io.BytesIO(encoded(PIXELS)))
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(image, PIXELS) for image in pool.map(decode, [given] * 40))

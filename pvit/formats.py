"""Which files are images, by their names and by their first bytes."""

import re

from PIL import Image

FORMATS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "BMP": "bmp",
    "TIFF": "tif",
    "GIF": "gif",
    "PPM": "ppm",
    "HEIC": "heic",
    "AVIF": "avif",
    "JPEG2000": "jp2",
    "TGA": "tga",
}
"""The name of each format that is read, and its usual suffix."""

HEAD_BYTES = 132
"""The first bytes of a file that tell its format."""

DICOM = "DICOM is not read; convert it to PNG"

_OTHER_SPELLINGS = "jpeg jpe jfif mpo apng dib tiff pgm pbm pnm heif hif j2k j2c jpf jpx targa"
_READ = {*FORMATS.values(), *_OTHER_SPELLINGS.split()}
_RAW = "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srw"
_UNREAD = "czi dds exr fits hdr jxl jxr nd2 ndpi nii nii.gz pcx psd qoi svg svs xcf"
_REFUSED = {
    **dict.fromkeys(("dcm", "dicom", "ima"), DICOM),
    # Most of these are TIFF inside, of which Pillow would decode a small preview.
    **dict.fromkeys(_RAW.split(), "camera raw is not read; convert it to JPEG"),
    **{suffix: f".{suffix} files are not read; convert it to PNG" for suffix in _UNREAD.split()},
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


def _suffix(name: str) -> str:
    _, dot, suffix = name.lower().rpartition(".")
    return "nii.gz" if name.lower().endswith(".nii.gz") else suffix if dot else ""


def has_image_suffix(name: str) -> bool:
    """Formats that cannot be decoded count too, so that they are reported and not passed over."""
    suffix = _suffix(name)
    return suffix in _READ or suffix in _REFUSED


def lacks_suffix(name: str) -> bool:
    """True for `scan`, `scan.2024-01` or `a.jpg_large`, where only the bytes can tell."""
    return name.upper() != "README" and not re.fullmatch(r"[a-z][a-z0-9]{0,3}|.*~", _suffix(name))


def refusal(name: str) -> str | None:
    """Why a file of this name is not decoded, if it is an image in a format that is not read."""
    return _REFUSED.get(_suffix(name))


def is_dicom(head: bytes) -> bool:
    return head[128:HEAD_BYTES] == b"DICM"


def starts_like_image(head: bytes) -> bool:
    """Text can start like BMP or PPM but holds no zero byte, and TGA has no signature to trust."""
    return is_dicom(head) or (b"\0" in head[:HEAD_BYTES] and format_of(head) not in (None, "TGA"))


def format_of(head: bytes) -> str | None:
    """The key of FORMATS that the first bytes show, whatever the file is called."""
    if head[4:8] == b"ftyp" and any(brand in head[8:32] for brand in _HEIC_BRANDS):
        return "HEIC"
    Image.init()
    for name in FORMATS:
        accepts = Image.OPEN[name][1] if name in Image.OPEN else None
        if accepts and accepts(head[:16]) is True:
            return name
    # A TGA's second byte says whether it has a palette, and its third gives the kind of pixels.
    return "TGA" if head[1:3] in (b"\0\2", b"\0\3", b"\0\n", b"\0\v", b"\1\1", b"\1\t") else None

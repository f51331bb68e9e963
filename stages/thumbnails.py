"""Small pictures that travel inside an HTML page."""

import base64
import io

from PIL import Image

from pvit.images import decode


def thumbnail(image: bytes, side: int = 112) -> str:
    """A JPEG data URI of the image, shrunk if need be so that its longer side is `side`."""
    picture = decode(image, side)
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    return jpeg_uri(picture)


def jpeg_uri(picture: Image.Image) -> str:
    """An RGB picture as a data URI."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

"""What the HTML pages share: escaped text, and embedded thumbnails."""

import base64
import io
import re

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape
from PIL import Image

from pvit.images import decode


def page_template(folder: str, name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("stages", folder),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"prose": _prose, "thousands": "{:,}".format}
    return environment.get_template(name)


def _prose(text: str) -> Markup:
    """Escape a sentence, and set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def thumbnail(image: bytes | str, side: int = 112) -> str:
    """A JPEG data URI of the image, shrunk if need be so that its longer side is `side`."""
    return shrunk_uri(decode(image, side), side)


def shrunk_uri(picture: Image.Image, side: int) -> str:
    scale = min(1, side / max(picture.size))
    width, height = (max(1, round(scale * length)) for length in picture.size)
    small = picture.resize((width, height), Image.Resampling.LANCZOS)
    small.info = {}  # The photo's comments stay out of the page.
    return jpeg_uri(small)


def jpeg_uri(picture: Image.Image) -> str:
    """An RGB picture as a data URI."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()

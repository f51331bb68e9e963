"""Images from wherever users keep them, as one stream of items."""

from pvit.errors import PvitError
from stores.sources.base import Item, Location, PassedOver, Source
from stores.sources.csv_list import CsvList
from stores.sources.folder import Folder
from stores.sources.image_file import ImageFile
from stores.sources.openood_list import OpenOodList
from stores.sources.several import Several
from stores.sources.tar_archive import TarArchive
from stores.sources.web_shards import ShardFolder, WebShard
from stores.sources.zip_archive import ZipArchive

__all__ = ["Item", "Location", "PassedOver", "Several", "Source", "open_source"]

FORMATS: tuple[type[Source], ...] = (
    ShardFolder,
    Folder,
    WebShard,
    TarArchive,
    ZipArchive,
    CsvList,
    OpenOodList,
    ImageFile,
)
"""The first that matches is taken."""


def open_source(location: Location) -> Source:
    try:
        location.path.stat()
    except OSError as error:
        raise PvitError(f"Cannot read {location.shown}: {error.strerror}.") from None
    return next(source for kind in FORMATS if (source := kind(location)).matches())

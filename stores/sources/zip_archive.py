"""A zip archive of an image folder, read in the order of its names."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial

from pvit.errors import PvitError
from pvit.images import UnreadableImage
from stores.sources.archive import Archive, Member, split_name

_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, NotImplementedError)


class ZipArchive(Archive):
    def matches(self) -> bool:
        return self.at.path.suffix.lower() == ".zip" and self.at.path.is_file()

    def members(self) -> Iterator[Member]:
        try:
            archive = zipfile.ZipFile(self.at.path)
        except PermissionError as error:
            raise PvitError(f"Cannot read {self.at.shown}: {error.strerror}.") from None
        except _DAMAGE as error:
            raise PvitError(f"{self.at.shown} is cut short, damaged or no zip archive.") from error
        with archive:
            for entry in sorted(archive.infolist(), key=_name):
                name, read = _name(entry), partial(_read, archive, entry)
                yield Member(split_name(name), name.endswith("/"), entry.file_size, read)


def _name(entry: zipfile.ZipInfo) -> str:
    """Names are UTF-8, which macOS writes without the flag. PowerShell writes backslashes."""
    raw = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    return raw.decode("utf-8", "surrogateescape").replace("\\", "/")


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.flag_bits & _ENCRYPTED:
        raise UnreadableImage("encrypted; unpack the archive first")
    # zipfile bounds the output of these two methods only.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableImage("compressed by a method other than deflate; unpack the archive first")
    try:
        with archive.open(entry) as stream:
            return stream.read(entry.file_size)
    except _DAMAGE as error:
        raise UnreadableImage("damaged in the archive") from error

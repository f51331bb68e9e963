"""A tar archive of an image folder, plain or compressed, read in the order of its members."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from pvit.errors import PvitError
from pvit.images import UnreadableImage
from stores.sources.archive import Archive, Member, split_name

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_HEADER_BYTES = 2**20
_LONG_HEADERS = (b"x", b"X", b"g", b"L", b"K")


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """Refuse a cut or damaged header, which tarfile takes for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It would read an extended header of any size."""
        if self.size < 0 or (self.type in _LONG_HEADERS and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarArchive(Archive):
    def matches(self) -> bool:
        return self.at.path.name.lower().endswith(SUFFIXES) and self.at.path.is_file()

    def members(self) -> Iterator[Member]:
        with (
            self._faults(),
            tarfile.open(self.at.path, tarinfo=_StrictHeader, encoding="utf-8") as archive,
        ):
            while header := archive.next():
                # tarfile would keep every header that it has read.
                archive.members.clear()  # type: ignore[attr-defined]
                read = partial(self._read, archive, header)
                yield Member(split_name(header.name), header.isdir(), header.size, read)
            # A compressed stream's checksum lies just past the padding.
            archive.fileobj.read(MAX_HEADER_BYTES)

    def _read(self, archive: tarfile.TarFile, header: tarfile.TarInfo) -> bytes:
        with self._faults():
            stream = archive.extractfile(header) if header.isfile() else None
            if stream is None:
                raise UnreadableImage(
                    "a link or special file; make the archive with --dereference --hard-dereference"
                )
            return stream.read()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise PvitError(f"Cannot read {self.at.shown}: {error.strerror}.") from None
        except (
            tarfile.TarError,
            OSError,
            EOFError,
            ValueError,
            RecursionError,
            zlib.error,
            lzma.LZMAError,
        ) as error:
            raise PvitError(f"{self.at.shown} is cut short, damaged or no tar archive.") from error

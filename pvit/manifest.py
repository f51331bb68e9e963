"""The JSON file that is written last in a folder and says what the folder holds."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint, write_text


class StaleError(PvitError):
    """Stored work is missing, damaged or out of date. The message names the way to remake it."""

    def __init__(self, path: Path, fault: str, remedy: str) -> None:
        super().__init__(path, fault, remedy)

    def __str__(self) -> str:
        path, fault, remedy = self.args
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{shown} {fault}. {remedy}"


def check_file(path: Path, digest: str, remedy: str) -> None:
    if not path.is_file() or file_digest(path) != digest:
        raise StaleError(path, "is missing or damaged", remedy)


class Record(BaseModel):
    """Stored fields, which cannot be changed. An unknown one is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Manifest(Record):
    """Subclasses add their fields. `fingerprint` stands for all that the contents depend on.

    A field that is added later has a default that describes the files of earlier versions.
    """

    FILE: ClassVar[str] = "manifest.json"
    VERSION: ClassVar[int] = 2

    fingerprint: str

    def sealed(self) -> dict[str, Any]:
        """The fields, with the format version and a checksum."""
        body = {"format_version": self.VERSION, **self.model_dump(mode="json")}
        return {**body, "checksum": fingerprint(body)}

    def write(self, folder: Path) -> None:
        write_text(folder / self.FILE, json.dumps(self.sealed(), indent=1) + "\n")

    @classmethod
    def _load(cls, folder: Path) -> Any:
        return json.loads((folder / cls.FILE).read_bytes())

    @classmethod
    def read(cls, folder: Path, remedy: str, expect: str | None = None) -> Self:
        """Read and check the manifest; with `expect`, its fingerprint too.

        `remedy` is the sentence that ends each error, such as "Run `pipeline pack`."
        """
        try:
            body = cls._load(folder)
            intact = body.pop("checksum") == fingerprint(body)
        except (FileNotFoundError, NotADirectoryError):
            raise StaleError(folder, "is missing or incomplete", remedy) from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            intact = False
        if not intact:
            raise StaleError(folder / cls.FILE, "is damaged", remedy)
        if (version := body.pop("format_version", None)) not in range(1, cls.VERSION + 1):
            raise PvitError(
                f"{folder} has format version {version}, and this release of pvit reads "
                f"versions up to {cls.VERSION}. Upgrade pvit."
            )
        try:
            manifest = cls.model_validate(body)
        except ValueError:
            raise StaleError(folder, "holds another kind of data", remedy) from None
        if expect is not None and manifest.fingerprint != expect:
            raise StaleError(folder, "is stale: it was made from other inputs or settings", remedy)
        return manifest

"""WebDataset shards, ours or anyone's. Only images, .cls and .json members are ever read."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pvit.errors import PvitError
from pvit.formats import has_image_suffix
from pvit.images import MAX_FILE_BYTES
from pvit.names import is_hidden
from stores.sources.base import Item, Source, written_group, written_label
from stores.sources.folder import Folder
from stores.sources.tar_archive import SUFFIXES, TarArchive

MAX_NOTE_BYTES = 2**24
_MEMBERS_SAMPLED = 64


class WebShard(Source):
    def matches(self) -> bool:
        """A tar in which an image shares its key with a .cls or, at the top level, a .json."""
        archive = TarArchive(self.at)
        if not archive.matches():
            return False
        first = {member.name: member for member in islice(archive.visible(), _MEMBERS_SAMPLED)}
        for member in first.values():
            *folders, name = member.parts
            key = "/".join([*folders, name.partition(".")[0]])
            noted = f"{key}.cls" in first or (not folders and f"{key}.json" in first)
            if member.has_image_suffix and noted:
                return True
        return False

    def items(self) -> Iterator[Item]:
        # The library imports torch, which no other source needs.
        from webdataset.tariterators import group_by_keys

        held = 0

        def files() -> Iterator[dict[str, Any]]:
            nonlocal held
            for member in TarArchive(self.at).visible():
                is_note = member.name.lower().endswith((".cls", ".json"))
                if member.has_image_suffix or (is_note and member.size <= MAX_NOTE_BYTES):
                    item = member.item(self.at.inside(member.name), None)
                    held += len(item.data)
                    if held > 2 * MAX_FILE_BYTES:
                        raise PvitError(f"{item.path} takes its sample past the limit of 1 GiB.")
                    yield {"fname": member.name, "data": item, "__url__": ""}

        try:
            for sample in group_by_keys(files()):
                held = 0
                yield from _images(sample)
        except ValueError as error:
            raise PvitError(f"{self.at.shown} holds the same member twice in a sample.") from error


def _images(sample: dict[str, Any]) -> Iterator[Item]:
    path, label, group, fault = None, None, None, None
    try:
        note = json.loads(sample["json"].data) if "json" in sample else {}
        (path, label), group = _describe(sample, note), _group(note)
    except (ValueError, RecursionError):
        fault = "its .cls or .json member is damaged"
    for suffix, item in sample.items():
        if has_image_suffix(f".{suffix}"):
            data = b"" if fault else item.data
            yield Item(path or item.path, label, data, fault or item.error, group)


def _group(note: Any) -> str | None:
    match note:
        case {"group": str() | int() as group}:
            return written_group(str(group).encode().decode())
    return None


def _describe(sample: dict[str, Any], note: Any) -> tuple[str | None, str | None]:
    """The original path, which our own shards keep, and the class."""
    match note:
        case {"path": str(path), "class_name": str() | None as label}:
            f"{path}{label}".encode()  # JSON can spell half a surrogate pair, which is no text.
            return path, label
        case _ if "cls" in sample:
            return None, written_label(sample["cls"].data.decode())
        case {"label": str() | int() as label}:
            return None, written_label(str(label).encode().decode())
    return None, None


class ShardFolder(Source):
    def matches(self) -> bool:
        """A folder that holds tar files and no image."""
        if not (self.at.path.is_dir() and any(self._tars())):
            return False
        return not any(entry.kind == "image" for entry in Folder(self.at).entries())

    def items(self) -> Iterator[Item]:
        tars = list(self.files())
        names = {path.name for path in tars}
        for entry in Folder(self.at).entries():
            is_index = entry.name.endswith((".json", ".jsonl"))
            if entry.kind == "other" and entry.name not in names and not is_index:
                self.at.passed_over.add(self.at.inside(entry.name))
        for path in tars:
            location = replace(self.at, path=path, shown=self.at.inside(path.name))
            shard = WebShard(location)
            yield from (shard if shard.matches() else TarArchive(location)).items()

    def files(self) -> Iterator[Path]:
        return iter(sorted(self._tars()))

    def _tars(self) -> Iterator[Path]:
        for path in self.at.path.glob("*.[tT]*"):
            if path.name.lower().endswith(SUFFIXES) and not is_hidden(path.name) and path.is_file():
                yield path

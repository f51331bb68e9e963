"""Writes that a crash cannot leave half done, and the digests that show damage."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pvit.errors import PvitError


def fingerprint(*parts: Any) -> str:
    """A short digest of JSON-like values, the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_parents(target: Path) -> None:
    """Raise if a file stands where one of the folders above `target` would be."""
    if not (above := next(filter(Path.exists, target.absolute().parents), target)).is_dir():
        raise PvitError(f"{target} cannot be written, since {above} is no folder.")


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a free path for a file or folder that takes the place of `target` once it is whole.

    The path lies in `scratch`, or else beside the target. After an error `target` is as it was.
    """
    scratch = scratch or target.parent
    scratch.mkdir(parents=True, exist_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    if scratch.stat().st_dev != target.parent.stat().st_dev:  # A folder linked to another disk
        scratch = target.parent
    new = scratch / f".{target.name}.{os.getpid()}.partial"
    old = scratch / f".{target.name}.{os.getpid()}.old.partial"
    remove(new)
    try:
        yield new
        if new.is_dir() and target.exists():
            remove(old)
            target.rename(old)
        new.replace(target)
        remove(old)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        remove(new)


def write_text(target: Path, text: str, scratch: Path | None = None) -> None:
    with replacing(target, scratch) as path:
        path.write_text(text, encoding="utf-8", newline="")

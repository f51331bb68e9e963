"""Which images a shard holds, or held before it was packed again.

A store names the shard of each chunk by its key. With that shard's digests, the chunk's rows can be
reused wherever their images lie now.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pvit.files import fingerprint, remove, write_text
from pvit.manifest import StaleError
from stores.outputs import stores_below
from stores.shards import Shard, SourceManifest
from stores.workspace import Workspace

DIGEST = np.dtype("S16")


def as_array(digests: Sequence[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(digests)), DIGEST)


class DigestSet:
    """Digests in 24 bytes each, where a set of strings would take over 100."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        joined = np.concatenate([np.empty(0, DIGEST), *arrays])
        self._sorted, self._places = np.unique(joined, return_index=True)

    def has(self, digests: np.ndarray) -> np.ndarray:
        first, last = (self._sorted.searchsorted(digests, side) for side in ("left", "right"))
        return first < last

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, str) and bool(self.has(as_array([digest]))[0])

    def places(self, digests: np.ndarray) -> np.ndarray:
        """Where each digest first stands in the arrays that were given, joined."""
        if not self.has(digests).all():
            raise KeyError("A digest is not in the set.")
        return self._places[self._sorted.searchsorted(digests)]


def shard_digests(folders: Iterable[Path]) -> Iterator[tuple[str, list[str]]]:
    """The key and the digests of each shard in these folders whose index is undamaged."""
    for shard in (shard for folder in folders for shard in _shards(folder)):
        with suppress(StaleError):
            yield shard.key, shard.index().digests


def packed_digests(folders: Iterable[Path]) -> Iterator[np.ndarray]:
    return (as_array(digests) for _, digests in shard_digests(folders))


def _shards(folder: Path) -> list[Shard]:
    try:
        manifest = SourceManifest.read(folder, "")
    except StaleError:
        return []
    return [shard for name in manifest.splits for shard in manifest.split(folder, name).shards]


def remember(workspace: Workspace, folder: Path) -> None:
    """Before the shards in `folder` go, keep their digests for as long as a store names them."""
    if not folder.exists():
        return
    named = {key for store in stores_below(workspace.priors) for key in store.manifest.keys}
    for file in list(workspace.digests.glob("*")):
        if file.name not in named:
            remove(file)
    for key, digests in shard_digests([folder]):
        if key in named:
            write_text(workspace.digests / key, json.dumps(digests))


def digests_by_key(workspace: Workspace) -> dict[str, np.ndarray]:
    """For the shards as they are now, and for those that `remember` has kept."""
    found = {key: as_array(each) for key, each in shard_digests(workspace.packed_sources())}
    for file in workspace.digests.glob("*"):
        with suppress(ValueError):
            if fingerprint(digests := json.loads(file.read_bytes())) == file.name:
                found[file.name] = as_array(digests)
    return found

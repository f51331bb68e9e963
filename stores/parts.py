"""Rows of features, each found by its image's digest, and kept until their stores are whole."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numcodecs import CRC32

from pvit.files import fingerprint, replacing
from pvit.manifest import StaleError
from stores.digests import DIGEST, DigestSet
from stores.outputs import Store

_CRC_BYTES = 4


class Parts:
    """The features that one body gave. A file holds at most a shard's rows, and has one writer.

    Only the digests are held in memory.
    """

    def __init__(self, root: Path, body: str, width: int) -> None:
        self.root, self.body, self.width = root, body, width
        self._row = np.dtype([("digest", DIGEST), ("features", "<f4", (width,))])
        self._files: dict[Path, np.ndarray] = {}
        self._index()

    def write(self, digests: np.ndarray, features: np.ndarray) -> None:
        rows = np.empty(len(digests), self._row)
        rows["digest"], rows["features"] = digests, features
        with replacing(self.root / self.body / _name(digests)) as path:
            path.write_bytes(CRC32(location="start").encode(rows.tobytes()))

    def held(self) -> DigestSet:
        """The digests that have a row. New files are checked, and damaged ones left out."""
        new = set((self.root / self.body).glob("[0-9a-f]*")) - self._files.keys()
        for path in sorted(new):
            with suppress(RuntimeError, ValueError):
                rows = np.frombuffer(CRC32(location="start").decode(path.read_bytes()), self._row)
                if _name(rows["digest"]) == path.name:
                    self._files[path] = rows["digest"].copy()
        if new:
            self._index()
        return self._held

    def read(self, digests: np.ndarray) -> np.ndarray:
        held = self._held if self._held.has(digests).all() else self.held()
        places = held.places(digests)
        numbers = np.searchsorted(self._starts, places, side="right") - 1
        features = np.empty((len(digests), self.width), np.float32)
        for number in np.unique(numbers):
            rows = np.memmap(self._paths[number], self._row, "r", offset=_CRC_BYTES)
            inside = numbers == number
            features[inside] = rows["features"][places[inside] - self._starts[number]]
        return features

    def salvage(
        self,
        stores: Iterable[Store],
        digests: Mapping[str, np.ndarray],
        wanted: DigestSet | None = None,
    ) -> None:
        """Copy the undamaged chunks of this body's stores that add a row, or a `wanted` row.

        `digests` holds those of a chunk's rows, by the chunk's key.
        """
        for store in (store for store in stores if store.manifest.body == self.body):
            held = self.held()
            for chunk, key in enumerate(store.manifest.keys):
                rows = digests.get(key, np.empty(0, DIGEST))
                new = rows[~held.has(rows)]
                if wanted.has(new).any() if wanted else len(new):
                    with suppress(StaleError):
                        self.write(rows, store.read("features", chunk))

    def _index(self) -> None:
        self._held, self._paths = DigestSet(self._files.values()), list(self._files)
        self._starts = np.cumsum([0, *map(len, self._files.values())])


def _name(digests: np.ndarray) -> str:
    return fingerprint(digests.tobytes().hex())

"""The features of single shards, kept until their store is whole, so that work can resume."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numcodecs import CRC32

from pvit.files import replacing
from pvit.manifest import StaleError
from stores.outputs import Store


@dataclass(frozen=True)
class Parts:
    """One file a shard, named by what went into it, so no two writers share a file."""

    root: Path
    body: str
    width: int

    def path(self, key: str) -> Path:
        return self.root / self.body / key

    def write(self, key: str, features: np.ndarray) -> None:
        with replacing(self.path(key)) as path:
            path.write_bytes(CRC32().encode(np.ascontiguousarray(features, np.float32)))

    def read(self, key: str) -> np.ndarray:
        data = CRC32().decode(self.path(key).read_bytes())
        return np.frombuffer(data, np.float32).reshape(-1, self.width).copy()

    def has(self, key: str) -> bool:
        try:
            return len(self.read(key)) > 0
        except (FileNotFoundError, RuntimeError, ValueError):
            return False

    def salvage(self, folder: Path, keys: set[str]) -> None:
        """Copy the undamaged chunks with these keys from a stale or damaged store."""
        try:
            store = Store.open(folder, remedy="")
        except StaleError:
            return
        for chunk, key in enumerate(store.manifest.keys):
            if store.manifest.body == self.body and key in keys and not self.has(key):
                with suppress(StaleError):
                    self.write(key, store.read("features", chunk))

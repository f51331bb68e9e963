"""A workspace's paths, and the lock that lets one command work there at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.artifacts = root / "artifacts"
        self.priors = self.artifacts / "priors"
        self.weights = self.artifacts / "weights"
        """The trained networks, one folder each."""
        self.predictions = self.artifacts / "networks"
        """The stores of the trained networks, one folder each."""
        self.scores = self.artifacts / "scores"
        self.bundle = self.artifacts / "bundle"
        self.results = root / "results"
        self.curves = self.results / "curves"
        self.work = root / ".work"
        """Unfinished work. Neither git nor DVC tracks it, so it outlives a killed stage."""
        self.parts = self.work / "parts"
        self.digests = self.work / "pack" / "digests"
        """Of the images in earlier shards, for which a prior's store still has rows."""
        self.sketches = self.work / "pack" / "sketches.sqlite"
        self.checkpoints = self.work / "checkpoints"

    def dataset(self, name: str) -> Path:
        """The archive that `pipeline fetch NAME` writes."""
        return self.root / "datasets" / f"{name}.tar"

    def shards(self, source: str) -> Path:
        """The shards of the source `train`, `test` or `ood-NAME`."""
        return self.artifacts / "shards" / source

    def packed_sources(self) -> list[Path]:
        """The folders of shards that exist, whether or not the settings list them."""
        return sorted((self.artifacts / "shards").glob("*/"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait until no other command works here. The system frees a killed command's lock."""
        self.work.mkdir(exist_ok=True)
        lock = FileLock(self.work / "lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            log.info("Another command is working in this workspace; waiting for it.")
            held = lock.acquire()
        with held:
            yield

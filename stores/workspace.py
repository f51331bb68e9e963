"""Where each thing lies in a workspace, and the lock that keeps two commands apart."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def work(self) -> Path:
        """Unfinished work. Neither git nor DVC tracks it, so it outlives a killed stage."""
        return self.root / ".work"

    @property
    def parts(self) -> Path:
        return self.work / "parts"

    @property
    def checkpoints(self) -> Path:
        return self.work / "checkpoints"

    @property
    def priors(self) -> Path:
        return self.artifacts / "priors"

    @property
    def weights(self) -> Path:
        """The trained networks, one folder each."""
        return self.artifacts / "weights"

    @property
    def predictions(self) -> Path:
        """The stores of the trained networks, one folder each."""
        return self.artifacts / "networks"

    @property
    def scores(self) -> Path:
        return self.artifacts / "scores"

    @property
    def bundle(self) -> Path:
        return self.artifacts / "bundle"

    @property
    def curves(self) -> Path:
        return self.results / "curves"

    def dataset(self, name: str) -> Path:
        """The archive that `pipeline fetch NAME` writes."""
        return self.root / "datasets" / f"{name}.tar"

    def shards(self, source: str) -> Path:
        """The shards of the source `train`, `test` or `ood-NAME`."""
        return self.artifacts / "shards" / source

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait until no other command works here. The system frees a killed command's lock."""
        self.work.mkdir(exist_ok=True)
        lock = FileLock(self.work / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Another command is working in this workspace; waiting for it.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

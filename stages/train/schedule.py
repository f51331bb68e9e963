"""How long, how deep and how fast a network is trained."""

import math
from typing import NamedTuple

from stages.config import Train


class Level(NamedTuple):
    """A schedule for any number of images."""

    images: int
    """The fewest images to see, within `max_epochs`."""
    min_epochs: int
    max_epochs: int
    learning_rate: float
    frozen: float


LIGHT = Level(images=1500, min_epochs=1, max_epochs=5, learning_rate=3e-5, frozen=0.5)
DEEP = Level(images=5000, min_epochs=2, max_epochs=10, learning_rate=5e-5, frozen=0.25)
MIN_BATCH, MAX_BATCH = 16, 256
# The batch grows with the images, as far as leaves this many steps in an epoch.
STEPS_PER_EPOCH = 500


class Schedule(NamedTuple):
    rows: int
    epochs: int
    batch_size: int
    learning_rate: float
    frozen: float

    @property
    def per_epoch(self) -> int:
        return self.rows // self.batch_size

    @property
    def steps(self) -> int:
        return self.per_epoch * self.epochs


def plan(settings: Train, level: Level, rows: int) -> Schedule:
    """The level's schedule for this many images, with whatever the settings fix."""
    doublings = int(math.log2(max(rows / (MIN_BATCH * STEPS_PER_EPOCH), 1)))
    batch_size = settings.batch_size or min(MIN_BATCH * 2**doublings, MAX_BATCH)
    epochs = max(level.min_epochs, math.ceil(level.images / rows))
    return Schedule(
        rows,
        settings.epochs or min(epochs, level.max_epochs),
        min(batch_size, rows),
        settings.learning_rate or level.learning_rate * math.sqrt(batch_size / MIN_BATCH),
        level.frozen if settings.frozen is None else settings.frozen,
    )

"""Which classes are known and which unknown, in each split of each benchmark."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pvit.errors import PvitError

# Table 1 of the ViPER supplement, as positions among the sorted class names. Its fourth CIFAR+50
# split is misprinted, and is replaced by that of the DIAS benchmark, whose other lists it shares.
SPLITS_FILE = Path(__file__).with_name("splits.json")
CLASS_COUNTS = {"cifar10": 10, "cifar+10": 10, "cifar+50": 10, "tiny-imagenet": 200}
OUTSIDE_SET, OUTSIDE_CLASSES = "cifar100", 100
SEEDED = "seeded"


@dataclass(frozen=True)
class Trial:
    benchmark: str
    number: int
    known: tuple[str, ...]
    outside: tuple[int, ...] | None = None
    """The unknown classes, as positions in CIFAR-100. None: the test images' other classes."""


def published_trials(benchmark: str, classes: list[str]) -> list[Trial]:
    if benchmark not in CLASS_COUNTS:
        raise PvitError(f"There is no benchmark {benchmark!r}. Choose from {list(CLASS_COUNTS)}.")
    if len(classes) != CLASS_COUNTS[benchmark]:
        raise PvitError(
            f"{benchmark} needs training images of {CLASS_COUNTS[benchmark]} classes, and this "
            f"workspace has {len(classes)}."
        )
    return [
        Trial(
            benchmark,
            number,
            tuple(classes[position] for position in split["known"]),
            tuple(split["unknown"]) if "unknown" in split else None,
        )
        for number, split in enumerate(json.loads(SPLITS_FILE.read_bytes())[benchmark], start=1)
    ]


def seeded_trials(classes: list[str], known: int | None, count: int, seed: int) -> list[Trial]:
    """`count` draws of `known` classes; by default three fifths of them, as in CIFAR10."""
    known = max(2, round(0.6 * len(classes))) if known is None else known
    if not 2 <= known < len(classes):
        raise PvitError(
            f"An open-set split needs at least 2 known classes and 1 unknown, so {known} of "
            f"{len(classes)} classes cannot be known."
        )
    random = np.random.default_rng(seed)
    draws = (sorted(random.permutation(len(classes))[:known]) for _ in range(count))
    return [
        Trial(SEEDED, number, tuple(classes[position] for position in draw))
        for number, draw in enumerate(draws, start=1)
    ]

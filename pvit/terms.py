"""The description of a chosen detector: which scores are summed, and why. It needs no torch."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from pvit.detector_names import OWN, DetectorName, parse_sum
from pvit.manifest import Manifest, Record


class Term(Record):
    """One detector on one network, standardised on known images."""

    network: str
    detector: str
    weight: float = 1.0
    mean: float = 0.0
    deviation: float = 1.0

    def __str__(self) -> str:
        return f"{'' if self.weight == 1 else f'{self.weight:g} × '}{self.network}/{self.detector}"

    def without_path(self) -> Self:
        name = DetectorName.parse(self.detector).relocated(lambda _: OWN)
        return self.model_copy(update={"detector": str(name)})

    def standardised(self, known: Any) -> Self:
        """With the mean and deviation of these scores of known images."""
        deviation = float(known.std()) if len(known) > 1 else 0.0
        return self.model_copy(update={"mean": float(known.mean()), "deviation": deviation or 1.0})

    def scale(self, scores: Any) -> Any:
        """This term's part of the sum, for an array or tensor of its detector's scores."""
        return (scores - self.mean) * (self.weight / self.deviation)


def named_terms(text: str, networks: Sequence[str]) -> list[Term]:
    """The terms of NETWORK/DETECTOR, or of several of those joined by +."""
    return [Term(network=net, detector=str(name)) for net, name in parse_sum(text, networks)]


class RareClasses(Record):
    """Classes with so few training images that nearness to their mean also counts as known."""

    images: dict[str, int]
    """Each one's number of different training images."""
    network: str
    level: float
    spread: float
    """The 5th percentile and the deviation of the terms' sum on known images."""

    def __str__(self) -> str:
        names = [f"{name!r} ({count})" for name, count in self.images.items()]
        more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
        return (
            f"Too few training images to be sure of the rate: {', '.join(names[:20])}{more}. "
            "With 3 or more, images near the class's mean count as known, so fewer unknown images "
            "are caught. With fewer, its new images will often be flagged. Add images to it."
        )


class Expected(Record):
    """The share of a held-out class that was caught in the rehearsal, at each of RATES."""

    RATES: ClassVar[tuple[float, ...]] = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)

    classes: int
    mean: list[float]
    low: list[float]
    high: list[float]
    """The 10th and the 90th percentile over the classes."""

    def at(self, rate: float) -> tuple[float, float, float]:
        """The mean, the low and the high share at this false-alarm rate."""
        mean, low, high = (
            float(np.interp(rate, [0, *self.RATES, 1], [0, *shares, 1]))
            for shares in (self.mean, self.low, self.high)
        )
        return mean, min(low, mean), max(high, mean)

    def sentence(self, rate: float, same_source: bool = True) -> str:
        """`same_source` is whether the threshold's images are like the training images."""
        mean, low, high = self.at(rate)
        if not same_source:
            return (
                f"Among the training images it caught {mean:.0%} of a new class. Expect less, and "
                "maybe far less, since the images that set the threshold are from another source."
            )
        return (
            f"Expect it to catch about {mean:.0%} of the images of a new class like yours: "
            f"{low:.0%} to {high:.0%}, depending on the class, and less of a close look-alike."
        )


class Choice(Manifest):
    """The detector that is deployed, and that the results call `auto`."""

    terms: list[Term]
    classifier: str
    """The network whose prediction is an image's class."""
    reason: str
    rare: RareClasses | None = None
    pooled: bool = False
    """Whether it is fitted on `train`, `val` and `calibration`, and calibrated by cross-fitting."""
    expected: Expected | None = None
    """None where no classes could be held out."""

    def without_paths(self) -> Self:
        """As a bundle stores it: FILE.py:CLASS becomes own:CLASS."""
        return self.model_copy(update={"terms": [term.without_path() for term in self.terms]})

    @property
    def formula(self) -> str:
        return " + ".join(map(str, self.terms))

    @property
    def networks(self) -> list[str]:
        """The networks that it reads. A PViT among them also needs its prior."""
        return list(dict.fromkeys([self.classifier, *(term.network for term in self.terms)]))

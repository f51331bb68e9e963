"""What lies in a bundle's folder, and the checks on it. Reading it needs no torch.

No file's name comes from the JSON: networks lie in numbered folders.
"""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pvit.calibration import rate_interval
from pvit.confidence import Confidence
from pvit.errors import PvitError
from pvit.files import file_digest
from pvit.manifest import Manifest, Record, StaleError
from pvit.networks.spec import NetworkManifest
from pvit.terms import Choice

DETECTOR_FILE = "detector.safetensors"
CALIBRATION_FILE = "calibration.safetensors"
ROWS_FILE = "rows.safetensors"
NO_BUNDLE_FILE = "no-bundle.txt"
REMEDY = "Copy the bundle again, or remake it with `pipeline bundle`."


def network_folder(bundle: Path, number: int) -> Path:
    return bundle / "networks" / str(number)


def digests(bundle: Path, manifest: "BundleManifest") -> dict[str, str]:
    """Of the files that the manifest pins. Each network's manifest pins its weights in turn."""
    paths = [bundle / DETECTOR_FILE, bundle / CALIBRATION_FILE]
    paths += [bundle / ROWS_FILE] if manifest.has_rows else []
    paths += [bundle / folder / NetworkManifest.FILE for folder in manifest.folders.values()]
    if missing := [path for path in paths if not path.is_file()]:
        raise StaleError(missing[0], "is missing", REMEDY)
    return {path.relative_to(bundle).as_posix(): file_digest(path) for path in paths}


class FalseAlarms(Record):
    """How many known images were called unknown, with the share's 95% interval."""

    alarms: int
    images: int
    low: float
    high: float

    @classmethod
    def of(cls, flagged: np.ndarray) -> Self:
        alarms, images = int(flagged.sum()), len(flagged)
        low, high = rate_interval(alarms, images)
        return cls(alarms=alarms, images=images, low=low, high=high)

    def __str__(self) -> str:
        if not self.images:
            return "not measured"
        return (
            f"{self.alarms:,} of {self.images:,}, {self.alarms / self.images:.1%} "
            f"(95% interval {self.low:.1%} to {self.high:.1%})"
        )


class Threshold(Record):
    """The images that set the threshold."""

    split: Literal["calibration", "test"]
    rows: list[int]
    """In that split's stores, whose `paths` name them."""
    reason: str | None = None
    """Why `calibration` did not set it alone."""


class Taught(Record):
    """How many examples a bundle has been taught."""

    unknown: int
    known: dict[str, int]

    def __str__(self) -> str:
        return f"taught {self.unknown:,} unknown and {sum(self.known.values()):,} known examples"


class BundleManifest(Manifest):
    choice: Choice
    networks: list[str]
    """Their names, in the order of their folders."""
    classes: list[str]
    """The classifier's, then any that were taught."""
    false_alarm_rate: float = Field(gt=0, lt=1)
    calibration_images: int
    test: FalseAlarms
    """At `false_alarm_rate`, on the groups in `test` that did not set the threshold."""
    test_by_class: dict[str, FalseAlarms] = Field(default_factory=dict)
    threshold: Threshold | None = None
    """None after `calibrate`, and in format version 1."""
    confidence: Confidence | None = None
    """None with one class, and in format version 1."""
    has_rows: bool = False
    """Whether it holds ROWS_FILE, which `scan` and `teach` need. Format version 1 does not."""
    taught: Taught | None = None
    files: dict[str, str]

    @model_validator(mode="after")
    def _check_networks(self) -> Self:
        if not (self.choice.terms and set(self.choice.networks) <= set(self.networks)):
            raise ValueError("the detector reads a network that is not listed")
        return self

    @property
    def expectation(self) -> str | None:
        """What share of a new class it should catch, in a sentence. Teaching outdates that."""
        if self.choice.expected is None or self.taught:
            return None
        same_source = self.threshold is not None and self.threshold.split == "calibration"
        return self.choice.expected.sentence(self.false_alarm_rate, same_source)

    @property
    def folders(self) -> dict[str, Path]:
        """Each network's folder, relative to the bundle."""
        return {name: network_folder(Path(), number) for number, name in enumerate(self.networks)}

    @classmethod
    def open(cls, bundle: Path, expect: str | None = None) -> Self:
        """The manifest, with every file checked but the weights, which are checked as they load."""
        if bundle.is_dir() and all(path.name == NO_BUNDLE_FILE for path in bundle.iterdir()):
            raise PvitError(
                f"{bundle} is empty. A bundle is calibrated on a share of the training images: "
                "give them with `pipeline init --train`, or as data.id.train."
            )
        if not (bundle / cls.FILE).is_file():
            remedy = "Give the folder that `pipeline bundle` writes, artifacts/bundle."
            raise StaleError(bundle, f"is no bundle: it has no {cls.FILE}", remedy)
        manifest = cls.read(bundle, REMEDY, expect)
        for name, digest in digests(bundle, manifest).items():
            if manifest.files.get(name) != digest:
                raise StaleError(bundle / name, "is damaged, or from another bundle", REMEDY)
        return manifest

    def network(self, bundle: Path, name: str) -> NetworkManifest:
        return NetworkManifest.read(bundle / self.folders[name], REMEDY)

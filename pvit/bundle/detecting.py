"""A deployed detector: from images to classes, scores, p-values, verdicts and confidences."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pvit.bundle.lessons import Answers, answer
from pvit.bundle.results import Detection, Verdict
from pvit.bundle.rows import FeatureRows, Kept
from pvit.bundle.scanning import Scan, scan
from pvit.bundle.writing import Contents, check_replaceable, write_bundle
from pvit.calibration import check_rate, p_values
from pvit.confidence import Confidence
from pvit.errors import PvitError
from pvit.files import replacing
from pvit.hardware import Hardware
from pvit.images import UnreadableImage
from pvit.inputs import ImageLike, Unlisted, batches, each_image, is_single, path_of
from pvit.networks.batches import stack
from pvit.networks.network import Network
from pvit.networks.runner import Runner
from pvit.outputs import Outputs
from pvit.prefetch import prefetch_batches
from pvit.preprocessing import Prepared, prepare

if TYPE_CHECKING:
    from pvit.bundle.teaching import Changes


# Several batches are decoded ahead, and a larger one would gain little speed for that memory.
MAX_BATCH = 64
NOT_FINITE = "the network gave NaN or infinity"


def nan_unless_finite(scores: Tensor, outputs: Mapping[str, Outputs]) -> Tensor:
    """The scores (N,), with NaN wherever any network gave NaN or infinity."""
    arrays = [array for own in outputs.values() for array in (own.logits, own.features)]
    return scores + (torch.cat(arrays, dim=1) * 0).sum(dim=1)


def confidences(confidence: Confidence, logits: Tensor, answers: Answers) -> Tensor:
    """The classifier's, but where taught examples gave the class."""
    taught = answers.confidence.to(logits.device).double()
    return torch.where(taught < 0, confidence(logits), taught)


def hardware_for(
    networks: Mapping[str, Network], device: str, precision: str, backend: str = "auto"
) -> Hardware:
    """By default a model that was given to `fit` runs in float32, so that its answers stay."""
    exact = any(network.spec.preprocessing.exact for network in networks.values())
    precision = "float32" if exact and precision == "auto" else precision
    return Hardware.choose(str(device), precision, backend)


class Bundle:
    """What `fit` and `load` give. No call changes it, so threads may share one."""

    def __init__(
        self, contents: Contents, networks: Mapping[str, Network], hardware: Hardware
    ) -> None:
        self.networks, self.hardware = networks, hardware
        self.runner = Runner(networks, hardware)
        self.group = self.runner.group
        side = max(each.size for each in self.group.preprocessings)
        self.batch_size = min(hardware.batch_size(side), MAX_BATCH)
        self._hold(contents)

    def _hold(self, contents: Contents) -> None:
        self.manifest, detector, self.calibration, self.kept, self.lessons = contents
        self.detector = detector.to(self.hardware.scoring_device)
        self.changes: Changes | None = None
        """What `teach` or `calibrate` changed, if one of them has just made this bundle."""

    @property
    def classes(self) -> list[str]:
        return self.manifest.classes

    @property
    def known_rows(self) -> FeatureRows | None:
        """A sample of the training images' features. A bundle from release 0.2.1 has none."""
        return self.kept.known if self.kept else None

    @property
    def contents(self) -> Contents:
        return Contents(self.manifest, self.detector, self.calibration, self.kept, self.lessons)

    def with_contents(self, contents: Contents) -> Self:
        """Another bundle, which shares this one's networks."""
        other = copy.copy(self)
        other._hold(contents)
        return other

    def require_rows(self, command: str) -> Kept:
        if self.kept is None:
            raise PvitError(
                f"This bundle is from an earlier release, and lacks the training features that "
                f"`{command}` needs.\nRebuild it: run `pipeline upgrade` and `dvc repro` in its "
                "workspace, or `pvit.fit` on its training images."
            )
        return self.kept

    def __repr__(self) -> str:
        manifest = self.manifest
        taught = f"; {manifest.taught}" if manifest.taught else ""
        catch = f" {manifest.expectation}" if manifest.expectation else ""
        return (
            f"Bundle({len(self.classes):,} classes; {manifest.choice.formula}; calibrated on "
            f"{manifest.calibration_images:,} images for {100 * manifest.false_alarm_rate:g}% "
            f"false alarms; on held-out images: {manifest.test}{taught}.{catch})"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder that `load` and the commands take. It replaces only a bundle."""
        check_replaceable(folder := Path(os.path.realpath(path)))
        with replacing(folder) as new:
            write_bundle(new, self.contents, lambda name, to: self.networks[name].save(to, ""))

    def rate(self, false_alarm_rate: float | None = None) -> float:
        """The given rate or else the bundle's, if there are enough calibration scores for it."""
        rate = self.manifest.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        check_rate(rate, len(self.calibration))
        return rate

    @overload
    def detect(
        self, images: bytes | Image.Image, false_alarm_rate: float | None = None
    ) -> Detection: ...

    @overload
    def detect(
        self,
        images: str | os.PathLike[str] | np.ndarray | Tensor,
        false_alarm_rate: float | None = None,
    ) -> Any: ...

    @overload
    def detect(
        self, images: Iterable[ImageLike], false_alarm_rate: float | None = None
    ) -> list[Detection]: ...

    def detect(
        self, images: Any, false_alarm_rate: float | None = None
    ) -> Detection | list[Detection]:
        """One result for one image, or a list for many, in their order.

        An image is a path, a file's bytes, a PIL image, or a uint8 array or tensor of shape (H, W),
        (H, W, C) or (C, H, W), in RGB order. Many are an iterable, an array of four dimensions or
        of paths, or the path of a folder, whose images come in sorted order.
        """
        results = list(self.stream(images, false_alarm_rate))
        return results[0] if is_single(images) else results

    def stream(
        self,
        images: ImageLike | Iterable[ImageLike],
        false_alarm_rate: float | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Detection]:
        """As `detect`, but lazily: only a few batches are in memory at a time."""
        rate = self.rate(false_alarm_rate)
        return (result for results, _ in self.read(images, rate, batch_size) for result in results)

    def scan(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        false_discovery_rate: float | None = None,
        batch_size: int | None = None,
    ) -> Scan:
        """Judge unlabelled images together, which finds more where unknown ones come in kinds.

        With `false_discovery_rate`, at most that share of the flagged images is expected to be
        known, in place of a share of the known images being flagged.
        """
        with torch.autocast("cpu", enabled=False):
            return scan(self, images, false_alarm_rate, false_discovery_rate, batch_size)

    def teach(self, unknown: Any = None, known: Any = None, labels: Any = None) -> "Bundle":
        """A new bundle that has also learnt these examples. Its `changes` say what that did.

        Args:
            unknown: Images or folders of them.
            known: Folders of class folders, a mapping from class to images, or `(images, labels)`.
                A class may be new. An image with no class keeps the one that it gets now.
            labels: One or several CSV files of marks, as the review page writes them.
        """
        from pvit.bundle.teaching import teach

        with torch.autocast("cpu", enabled=False):
            return teach(self, unknown, known, labels)

    def calibrate(self, images: Any) -> "Bundle":
        """A new bundle whose threshold comes from this random sample of known images."""
        from pvit.bundle.teaching import calibrate

        with torch.autocast("cpu", enabled=False):
            return calibrate(self, images)

    def read(
        self, images: Any, rate: float, batch_size: int | None = None
    ) -> Iterator[tuple[list[Detection], FeatureRows | None]]:
        """Each batch's results, and the rows of those that are no errors."""
        if batch_size is not None and batch_size < 1:
            raise PvitError(f"The batch size must be at least 1, not {batch_size}.")
        return (self._results(batch, rate) for batch in self._load(each_image(images), batch_size))

    def outputs(self, images: Sequence[Prepared]) -> dict[str, Outputs]:
        """Each network's outputs for one batch of images, as `prepare` gives them."""
        outputs = self.runner(stack(images))
        return {name: own.to(self.hardware.scoring_device) for name, own in outputs.items()}

    def _load(
        self, images: Any, batch_size: int | None
    ) -> Iterator[list[Detection | tuple[str | None, Prepared]]]:
        """Decode in threads, but a single image without them."""
        size = batch_size or self.batch_size
        count = len(images) if isinstance(images, Sequence | np.ndarray | Tensor) else None
        self.runner.expect(count or 0)
        if count == 1:
            return (list(map(self._prepare, batch)) for batch in batches(images, size))
        return prefetch_batches(self._prepare, batches(images, size), lambda _, loaded: loaded)

    def _prepare(self, image: Any) -> Detection | tuple[str | None, Prepared]:
        """The image's path and pixels, or its result if it gives none."""
        if isinstance(image, Unlisted):
            return Detection(image.path, "error", error=image.cause)
        try:
            return path_of(image), prepare(image, self.group.preprocessings)
        except UnreadableImage as error:
            return Detection(path_of(image), "error", error=str(error))

    def _results(
        self, batch: list[Detection | tuple[str | None, Prepared]], rate: float
    ) -> tuple[list[Detection], FeatureRows | None]:
        readable = [entry[1] for entry in batch if isinstance(entry, tuple)]
        predictions, rows = self._predict(readable) if readable else ([], None)
        figures, results = iter(predictions), []
        for entry in batch:
            if isinstance(entry, Detection):
                results.append(entry)
                continue
            predicted, score, p_value, confidence = next(figures)
            if np.isfinite(score):
                verdict: Verdict = "unknown" if p_value <= rate else "known"
                name = self.classes[predicted]
                result = Detection(entry[0], verdict, name, score, p_value, confidence=confidence)
                results.append(result.linked(self))
            else:
                results.append(Detection(entry[0], "error", error=NOT_FINITE))
        return results, rows

    @torch.inference_mode()
    def _predict(
        self, images: Sequence[Prepared]
    ) -> tuple[list[tuple[int, float, float, float | None]], FeatureRows]:
        """Each image's class, score, p-value and confidence, and the rows of the finite scores."""
        # A caller's own autocast must not lower the precision of the heads.
        with torch.autocast(self.hardware.device.type, enabled=False):
            outputs = self.outputs(images)
        scores = nan_unless_finite(self.detector.score(outputs), outputs).cpu()
        logits = outputs[self.manifest.choice.classifier].logits.cpu()
        networks = self.kept.known.features if self.kept else ()
        features = {name: outputs[name].features.cpu() for name in networks}
        rows = FeatureRows(features, logits.argmax(dim=1), scores=scores)
        answers = answer(self.lessons, features, scores, rows.labels)
        columns = (answers.labels, answers.scores, p_values(self.calibration, answers.scores))
        fitted = self.manifest.confidence
        sure = confidences(fitted, logits, answers).tolist() if fitted else [None] * len(logits)
        figures = list(zip(*(column.tolist() for column in columns), sure, strict=True))
        return figures, rows.take(answers.scores.isfinite())

"""What a bundle was taught: a regression on examples that changes scores and classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pvit.bundle.kernel import SHRINKAGE, Ridge, Space, centre_and_spread
from pvit.bundle.rows import UNKNOWN, Kept, balanced, spaced
from pvit.combination import under
from pvit.detectors.numerics import kernel


@dataclass(frozen=True)
class TeachSettings:
    """The defaults were chosen on held-out training classes, by benchmarks/detection."""

    shrinkage: float = SHRINKAGE
    sharpness: float = 4.0
    penalty: float = 1.0
    landmarks: int = 512
    """At most this many known rows, and twice as many examples."""
    hinge: float = 1.5
    """Likeness to the unknown examples counts from this many deviations above known images'."""
    weight: float = 1.0
    kept: float = 0.9
    """The share of a new class that should be known."""
    taken: float = 0.01
    """The share of the other training images and examples that may count as a class's examples."""


class Answers(NamedTuple):
    scores: Tensor
    labels: Tensor
    confidence: Tensor
    """Of a class that the examples gave. It is negative where the classifier's answer stands."""


class Lessons(nn.Module):
    """With `u` the likeness to the unknown examples, and `c` that to a class's known examples:

    `score = max(detector − max(0, u), level + max c)`, where `c` counts only above zero and then
    also gives the class. Both are linear in the kernel, and already in units of the score.
    """

    landmarks: Tensor
    coefficients: Tensor
    """(M, 1 + C): `u`, then each `c`."""
    offsets: Tensor
    labels: Tensor
    precisions: Tensor

    def __init__(self, space: Space, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.space, self._state = space, dict(state)
        self.sharpness, self.level = float(state["sharpness"]), float(state["level"])
        for name in ("landmarks", "coefficients", "offsets", "labels", "precisions"):
            self.register_buffer(name, state[name])

    def forward(self, features: Mapping[str, Tensor], scores: Tensor, labels: Tensor) -> Answers:
        with torch.autocast(scores.device.type, enabled=False):
            near = kernel(self.space(features) @ self.landmarks.T, self.sharpness)
            likeness = (near @ self.coefficients + self.offsets).to(scores)
        scores = scores - likeness[:, 0].clamp_min(0)
        if not len(self.labels):
            return Answers(scores, labels, torch.full_like(scores, -1))
        best, column = likeness[:, 1:].max(dim=1)
        taught = best > 0
        # `scores * 0` keeps NaN, which ONNX's maximum may drop.
        return Answers(
            torch.where(taught, scores.maximum(self.level + best) + scores * 0, scores),
            torch.where(taught, self.labels[column], labels),
            torch.where(taught, self.precisions[column], -1.0).to(scores),
        )

    def state(self) -> dict[str, Tensor]:
        state = self._state | {f"space/{key}": own for key, own in self.space.state().items()}
        return {f"lessons/{key}": own.contiguous() for key, own in state.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], kept: Kept) -> Self:
        own = under(state, "lessons/")
        return cls(Space.from_state(under(own, "space/"), kept.known.features), own)


def answer(
    lessons: Lessons | None, features: Mapping[str, Tensor], scores: Tensor, labels: Tensor
) -> Answers:
    """The detector's scores and the classifier's labels, after any lessons."""
    if lessons is None:
        return Answers(scores, labels, torch.full_like(scores, -1))
    return lessons(features, scores, labels)


def fit_lessons(kept: Kept, settings: TeachSettings | None = None) -> Lessons | None:
    """Regress each mark against the training rows and the other examples.

    Of the calibration rows it reads only quantiles, which set the scales.
    """
    settings, known, examples = settings or TeachSettings(), kept.known, kept.examples
    if not len(examples):
        return None
    assert kept.calibration.scores is not None
    space = Space.of(known.features, known.labels, settings.shrinkage)
    rows = torch.cat([space(known.features), space(examples.features)])
    chosen = torch.from_numpy(balanced(examples.labels.numpy(), 2 * settings.landmarks))
    landmarks = torch.cat([spaced(len(known), settings.landmarks), len(known) + chosen])
    ridge = Ridge(rows, landmarks, torch.ones(len(rows)), settings.sharpness, settings.penalty)
    classes = examples.labels[examples.labels != UNKNOWN].unique()
    marks = examples.labels[:, None] == torch.cat([torch.tensor([UNKNOWN]), classes])
    targets = torch.cat([torch.zeros(len(known), marks.shape[1]), marks.float()])
    # An unknown example counts against each class.
    targets[:, 1:] -= targets[:, :1]
    coefficients, left_out = ridge.coefficients(targets), ridge.left_out(targets)

    def predict(some: Tensor) -> Tensor:
        return kernel(some @ ridge.landmarks.T, settings.sharpness) @ coefficients

    unseen, fitted = predict(space(kept.calibration.features)), predict(rows[len(known) :])
    median, spread = centre_and_spread(kept.calibration.scores)
    centre, deviation = centre_and_spread(unseen[:, 0])
    slopes, cuts = [settings.weight * spread / deviation], [centre + settings.hinge * deviation]
    precisions, truth = [], torch.cat([known.labels, examples.labels])
    for column, label in enumerate(classes.tolist(), 1):
        own, members = left_out[:, column], targets[:, column] > 0
        least = float(fitted[marks[:, column], column].min())
        is_new = not (known.labels == label).any()
        cut = _cut(own[members], own[~members], least, is_new, settings)
        slopes.append(spread / max(abs(cut), 1e-6))
        cuts.append(cut)
        passed = own > cut
        precisions.append(float(((passed & (truth == label)).sum() + 1) / (passed.sum() + 2)))
    state = {
        "landmarks": ridge.landmarks,
        "coefficients": coefficients * torch.tensor(slopes),
        "offsets": -torch.tensor(cuts) * torch.tensor(slopes),
        "labels": classes,
        "precisions": torch.tensor(precisions),
        "sharpness": torch.tensor(settings.sharpness),
        "level": torch.tensor(median - spread, dtype=torch.float64),
    }
    return Lessons(space, state)


def _cut(
    members: Tensor, others: Tensor, least: float, is_new: bool, settings: TeachSettings
) -> float:
    """The prediction from which an image counts as one of a class's examples.

    `members` and `others` are left-out predictions, and `least` is the members' least fitted one.
    Odd images of a class that has training images vouch only for what is very like them.
    """
    from scipy.special import stdtrit

    cut, count = 0.75 * least, len(members)
    if is_new and count > 2:
        margin = stdtrit(count - 1, settings.kept) * (1 + 1 / count) ** 0.5
        cut = min(cut, float(members.mean() - margin * members.std()))
    return max(cut, float(others.quantile(1 - settings.taken)) if len(others) else 0.0, 1e-3)

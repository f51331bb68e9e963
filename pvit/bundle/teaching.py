"""`Bundle.teach` and `Bundle.calibrate`: from images to a new bundle, and what changed."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pvit.bundle.format import FalseAlarms, Taught
from pvit.bundle.kernel import BLOCK_ROWS, Space
from pvit.bundle.lessons import answer, fit_lessons
from pvit.bundle.marked import read_marked, read_unlabelled
from pvit.bundle.rows import MAX_CALIBRATION_ROWS, UNKNOWN, FeatureRows, Kept, row_limit
from pvit.bundle.writing import Contents
from pvit.calibration import needed, p_values
from pvit.errors import PvitError
from pvit.files import fingerprint
from pvit.fitting.cut import Known, group_images, new_rows
from pvit.fitting.examples import Example, Label, read_examples
from pvit.inputs import is_folder
from pvit.names import KNOWN, check_spellings
from pvit.progress import progress

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle

# Rows this alike are one image, whatever the precision that the network ran in.
SAME_IMAGE = 0.998
# Past this share of training images, a sample is refused: the bundle cannot recognise them all.
MAX_SEEN = 0.02
NOT_MEASURED = {"test": FalseAlarms.of(np.empty(0)), "test_by_class": {}}


@dataclass(frozen=True)
class Changes:
    """What `teach` or `calibrate` changed. Print it."""

    flagged: dict[str, tuple[int, int, int]]
    """For each set of images: their number, and how many were flagged before and after."""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{name}: {before:,} of {images:,} were flagged before, {after:,} now."
            for name, (images, before, after) in self.flagged.items()
        ]
        return "\n".join(lines + self.notes)


@torch.no_grad()
def teach(bundle: "Bundle", unknown: Any, known: Any, labels: Any) -> "Bundle":
    kept = bundle.require_rows("teach")
    marked = read_marked(unknown, known, labels, bundle.classes)
    rows = _rows(bundle, [each.example for each in marked])
    named = {str(each.example.label) for each in marked if each.example.label is not None}
    classes = bundle.classes + (added := sorted(named - set(bundle.classes)))
    check_spellings(added, "the examples")
    positions: dict[Label | None, int] = {name: number for number, name in enumerate(classes)}
    # A known image without a class keeps the one that the bundle gives it.
    marks = [
        UNKNOWN if each.is_unknown else positions.get(each.example.label, own)
        for each, own in zip(marked, _answers(bundle, rows)[1].tolist(), strict=True)
    ]
    new = replace(rows, labels=torch.tensor(marks))
    notes = [f"New class: {name}." for name in added]
    # In the fit, a calibration image would score higher than the images that it stands for.
    is_calibration = _matches(kept, rows, kept.calibration)
    used = ~(is_calibration & (new.labels != UNKNOWN))
    if not used.all():
        notes.append(
            f"Known examples left out, since they set the threshold: {int((~used).sum()):,}."
        )
    if seen := int((_matches(kept, rows, kept.known) & (new.labels == UNKNOWN)).sum()):
        notes.append(f"Unknown examples that are training images: {seen:,}. Check those marks.")
    examples = _merged(kept.examples, new, used)
    counts = examples.labels[examples.labels != UNKNOWN].bincount(minlength=len(classes)).tolist()
    taught = Taught(
        unknown=int((examples.labels == UNKNOWN).sum()),
        known={name: count for name, count in zip(classes, counts, strict=True) if count},
    )
    result = _updated(bundle, kept._replace(examples=examples), classes=classes, taught=taught)
    before, after = _flagged(bundle, rows), _flagged(result, rows)
    sets = {"Unknown examples": new.labels == UNKNOWN, "Known examples": new.labels != UNKNOWN}
    flagged = {name: _counts(before[own], after[own]) for name, own in sets.items() if own.any()}
    flagged["Calibration images"] = _counts(
        *(_flagged(b, kept.calibration) for b in (bundle, result))
    )
    if len(against := (after != (new.labels == UNKNOWN)).logical_and(used).nonzero()):
        notes.append(
            f"Examples that still get the other verdict: {len(against):,}, such as "
            f"{marked[int(against[0])].example.name}. Check those marks, or give more like them."
        )
    if len(result.calibration) < len(bundle.calibration):
        notes.append(
            f"The threshold now comes from {len(result.calibration):,} of the "
            f"{len(bundle.calibration):,} calibration images. To use more, run `calibrate`."
        )
    result.changes = Changes(flagged, notes)
    return result


@torch.no_grad()
def calibrate(bundle: "Bundle", images: Any) -> "Bundle":
    kept = bundle.kept
    items = read_unlabelled(images) if is_folder(images) else read_examples(images).items
    items.sort(key=lambda item: item.digest)
    described = [Known(item.digest, KNOWN, None) for item in items]
    groups, _ = group_images(described, (item.load() for item in items))
    counted = new_rows(groups, groups[:0], 0)
    copies = len(items) - len(counted)
    notes = [f"Copies that are left out: {copies:,}."] if copies else []
    rows = _rows(bundle, [items[row] for row in counted])
    if kept:
        seen = _matches(kept, rows, kept.known)
        if bundle.manifest.choice.pooled and kept.same_source:
            seen |= _matches(kept, rows, kept.calibration)
        if seen.sum() > MAX_SEEN * len(rows):
            raise PvitError(
                f"At least {int(seen.sum()):,} of these images are training images, which score "
                "higher than new ones. Give a random sample of known images that are new."
            )
        if (seen := seen | _matches(kept, rows, kept.examples)).any():
            notes.append(f"Training or taught images that are left out: {int(seen.sum()):,}.")
        rows = rows.take(~seen)
    if len(rows) < (least := needed(rate := bundle.manifest.false_alarm_rate)):
        raise PvitError(
            f"A false-alarm rate of {100 * rate:g}% needs at least {least} different images that "
            f"are new to the bundle, and there are {len(rows)}."
        )
    if kept:
        width = sum(own.shape[1] for own in rows.features.values())
        sample = rows.take(torch.arange(len(rows))[: row_limit(MAX_CALIBRATION_ROWS, width)])
        kept = kept._replace(calibration=replace(sample, names=None), same_source=False)
    result = _updated(bundle, kept, rows, threshold=None)
    counts = _counts(_flagged(bundle, rows), _flagged(result, rows))
    result.changes = Changes({"Calibration images": counts}, notes)
    return result


def _rows(bundle: "Bundle", items: list[Example]) -> FeatureRows:
    """Named by their digests."""
    parts, names = [], (item.name for item in items)
    images = (item.load() for item in progress("Running the networks", items))
    for detections, rows in bundle.read(images, bundle.rate()):
        for detection, name in zip(detections, names, strict=False):
            if detection.error:
                raise PvitError(f"Cannot use {name}: {detection.error}.")
        parts += [rows] if rows else []
    return replace(FeatureRows.concatenate(parts), names=[item.digest for item in items])


def _matches(kept: Kept, rows: FeatureRows, others: FeatureRows) -> Tensor:
    """Whether each row is the same image as one of the others."""
    if not len(others):
        return torch.zeros(len(rows), dtype=torch.bool)
    space = Space.of(kept.known.features)
    theirs, blocks = space(others.features), space(rows.features).split(BLOCK_ROWS)
    return torch.cat([(block @ theirs.T).amax(dim=1) > SAME_IMAGE for block in blocks])


def _merged(old: FeatureRows, new: FeatureRows, used: Tensor) -> FeatureRows:
    """Each image with its latest mark. A new row that is not `used` still cancels an old mark.

    The order is the digests', whatever the order of teaching.
    """
    both = FeatureRows.concatenate([old, replace(new, scores=None)])
    latest = {name: row for row, name in enumerate(both.names or ())}
    rows = torch.tensor([latest[name] for name in sorted(latest)])
    return both.take(rows[torch.cat([torch.ones(len(old), dtype=torch.bool), used])[rows]])


def _updated(
    bundle: "Bundle", kept: Kept | None, calibration: FeatureRows | None = None, **fields: Any
) -> "Bundle":
    """Refit the lessons, and set the threshold from `calibration` or else the kept rows."""
    lessons = fit_lessons(kept) if kept else None
    rows = calibration or (kept and kept.calibration)
    assert rows and rows.scores is not None
    scores = answer(lessons, rows.features, rows.scores, rows.labels).scores.sort().values
    fields |= NOT_MEASURED | {"calibration_images": len(scores), "files": {}}
    fields["fingerprint"] = fingerprint(bundle.manifest.fingerprint, scores.tolist())
    manifest = bundle.manifest.model_copy(update=fields)
    return bundle.with_contents(Contents(manifest, bundle.detector, scores, kept, lessons))


def _answers(bundle: "Bundle", rows: FeatureRows) -> tuple[Tensor, ...]:
    assert rows.scores is not None
    return answer(bundle.lessons, rows.features, rows.scores, rows.labels)


def _flagged(bundle: "Bundle", rows: FeatureRows) -> Tensor:
    return p_values(bundle.calibration, _answers(bundle, rows)[0]) <= bundle.rate()


def _counts(before: Tensor, after: Tensor) -> tuple[int, int, int]:
    return len(before), int(before.sum()), int(after.sum())

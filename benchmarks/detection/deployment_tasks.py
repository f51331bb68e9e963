"""The rows that `scan` and `teach` are measured on. They come from stores, with no network run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from pvit.bundle.format import DETECTOR_FILE, BundleManifest
from pvit.bundle.loading import read_rows
from pvit.bundle.rows import FeatureRows, Kept
from pvit.combination import Combination
from pvit.errors import PvitError
from pvit.fitting.assembly import assemble
from pvit.fitting.auto import choose
from pvit.fitting.fitter import Fitter
from pvit.fitting.in_memory import Part, head_for, outputs_by_split
from pvit.fitting.rows import NetworkRows, Rows
from pvit.outputs import Outputs
from stages import params
from stages.common.catalog import Catalog
from stages.common.rows import open_rows

RATE = 0.05
# Of the training rows of the classes that stay known, this share makes up the batches.
BATCH_SHARE = 0.35
MAX_ROWS = 8000
MAX_HELD = 10


class Task(NamedTuple):
    kept: Kept
    known: FeatureRows
    """New images of known classes."""
    unknown: FeatureRows
    kinds: np.ndarray
    """Each unknown image's class."""


def from_bundle(workspace: Path) -> Task:
    """The workspace's bundle, the `test` rows that did not set its threshold, and `ood-near`."""
    catalog = Catalog(config := params.load(workspace))
    manifest = BundleManifest.open(folder := config.workspace.bundle)
    kept, _ = read_rows(folder, manifest)
    if kept is None or manifest.threshold is None:
        raise PvitError(f"Run `pipeline bundle` in {workspace}.")
    detector = Combination.from_state(manifest.choice, load_file(folder / DETECTOR_FILE))
    rows = open_rows(catalog, ["test"], list(kept.known.features))

    def scored(split: str) -> FeatureRows:
        outputs = {name: own.outputs[split] for name, own in rows.networks.items()}
        return _scored(detector, manifest.choice.classifier, outputs)

    used = manifest.threshold.rows if manifest.threshold.split == "test" else []
    paths = catalog.store(catalog.guide, "ood-near").column("paths")
    kinds = np.unique([PurePath(path).parent.name for path in paths], return_inverse=True)[1]
    unused = np.setdiff1d(rows.splits["test"].counted, used)
    return Task(kept, scored("test").take(unused), scored("ood-near"), kinds)


def from_training(workspace: Path, splits: int, shifted: bool = False) -> Iterator[Task]:
    """Tasks on the frozen priors' features, with a third of the classes held out, or MAX_HELD.

    If `shifted`, calibration images and batches come from another source than the training images.
    """
    catalog = Catalog(params.load(workspace))
    sources = ("train", "val", "calibration")
    rows = open_rows(catalog, sources, catalog.priors)
    counted = [rows.splits[split].counted[:MAX_ROWS] for split in sources]
    source = np.repeat(sources, [len(own) for own in counted])
    pairs = list(zip(sources, counted, strict=True))
    labels = np.concatenate([rows.splits[split].labels[own] for split, own in pairs])
    features = {
        name: torch.cat([Outputs.concatenate(each.outputs[s]).features[own] for s, own in pairs])
        for name, each in rows.networks.items()
    }
    order = np.random.default_rng(0).permutation(len(rows.classes))
    for split in range(splits):
        count = min(round(len(order) / 3), MAX_HELD)
        held = np.roll(order, -split * count)[:count]
        stay = np.setdiff1d(order, held)
        drawn = np.random.default_rng(split).random(len(labels)) < BATCH_SHARE
        place = np.where(drawn & (source == "train"), "test", source)
        if shifted:
            later = np.where(drawn, "calibration", "test")
            place = np.where(source == "val", "val", "train")
            place = np.where(_far_half(features[rows.guide], labels), later, place)
        place[np.isin(labels, held)] = "unknown"
        members = {name: np.flatnonzero(place == name) for name in (*sources, "test", "unknown")}
        parts = {name: Part(own, np.arange(len(own))) for name, own in members.items()}
        truth = np.where(place == "unknown", -1, np.searchsorted(stay, labels))
        classes, networks = [rows.classes[label] for label in stay], {}
        for name, own in features.items():
            head = head_for(own, truth, parts, len(stay))
            spec = rows.networks[name].spec.model_copy(update={"classes": classes})
            networks[name] = NetworkRows(spec, head, outputs_by_split(own, head, truth, parts))
        own_rows = Rows(classes, {n: p.rows(truth) for n, p in parts.items()}, networks, rows.guide)
        task = _assembled(own_rows, labels[members["unknown"]])
        yield task._replace(kept=task.kept._replace(same_source=not shifted))


def _far_half(features: Tensor, labels: np.ndarray) -> np.ndarray:
    """Half of each class, cut across the direction in which that class varies most."""
    far = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        own = features[labels == label].float()
        along = torch.linalg.svd(own - own.mean(dim=0), full_matrices=False).U[:, 0]
        far[labels == label] = (along > along.median()).numpy()
    return far


def _assembled(rows: Rows, kinds: np.ndarray) -> Task:
    fitter = Fitter(rows)
    choice = choose(fitter)
    contents = assemble(fitter, choice, RATE)
    assert contents.kept

    def scored(split: str) -> FeatureRows:
        outputs = {name: own.outputs[split] for name, own in rows.networks.items()}
        return _scored(contents.detector, choice.classifier, outputs)

    return Task(contents.kept, scored("test"), scored("unknown"), kinds)


def _scored(
    detector: Combination, classifier: str, outputs: Mapping[str, Iterable[Outputs]]
) -> FeatureRows:
    whole = {name: Outputs.concatenate(batches) for name, batches in outputs.items()}
    features = {name: own.features.float() for name, own in whole.items()}
    rows = FeatureRows(features, whole[classifier].logits.argmax(dim=1))
    return replace(rows, scores=detector.score(whole))

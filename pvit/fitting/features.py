"""The networks of `pvit.fit`: which priors it uses, and their features of the images."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvit.effort import DEFAULT_PRIORS, OPTIONAL_ADVICE, Level, reaches
from pvit.errors import PvitError
from pvit.fitting.examples import Example
from pvit.fitting.folds import make_folds
from pvit.fitting.in_memory import Part
from pvit.fitting.own_head import keep_classes
from pvit.fitting.selection import sample_sizes, select, unrehearsed
from pvit.hardware import Hardware
from pvit.images import UnreadableImage
from pvit.inputs import batches
from pvit.networks.batches import Pixels, stack
from pvit.networks.network import Network
from pvit.networks.priors import load_prior
from pvit.networks.runner import Runner
from pvit.networks.source import Source, parse_prior
from pvit.prefetch import prefetch_batches
from pvit.preprocessing import WHOLE_FRAME, Prepared, prepare
from pvit.progress import progress

log = logging.getLogger(__name__)


def load_priors(
    specs: str | Sequence[str], size: int | None, classes: list[str]
) -> dict[str, Network]:
    """Each with its own head if that covers the classes, and else with none."""
    networks: dict[str, Network] = {}
    for name, source, weights in map(parse_prior, [specs] if isinstance(specs, str) else specs):
        if name in networks:
            raise PvitError(f"Two priors are named {name!r}. Tell them apart with NAME=...")
        network = networks[name] = load_prior(source, Path(weights) if weights else None, size)
        own = network.spec.classes
        covers = set(classes) <= set(own) or (len(own) == len(classes) > 1 and not any(own))
        if covers and (weights or Source.parse(source).is_users(Path)):
            raise PvitError(f"{name} is a classifier for these classes. Give it as `model=`.")
        if covers:
            keep_classes(network, own, classes)
        else:
            _drop_head(network)
    return networks


def _drop_head(network: Network) -> Network:
    network.set_head(network.head.take([]), [])
    network.set_frame(WHOLE_FRAME)
    return network


def with_optional_priors(
    required: Mapping[str, Network],
    level: Level,
    size: int | None,
    hardware: Hardware,
    items: list[Example],
    labels: np.ndarray,
    parts: Mapping[str, Part],
    seed: int,
) -> tuple[dict[str, Network], dict[str, Tensor]]:
    """The priors that do best on a sample, and their features of all the images."""
    tried = [n for n, each in DEFAULT_PRIORS.items() if each.try_at and reaches(level, each.try_at)]
    sizes = sample_sizes(int(labels.max()) + 1)
    sample = {split: parts[split].members[:count] for split, count in sizes.items()}
    truth = {split: labels[rows] for split, rows in sample.items()}
    is_rehearsed = tried and make_folds(truth["train"], truth["val"], seed)
    if tried and not is_rehearsed:
        tried = unrehearsed([], tried).priors
    try:
        optional = {n: _drop_head(load_prior(DEFAULT_PRIORS[n].model, size=size)) for n in tried}
    except PvitError as error:
        raise PvitError(f"{error}\n{OPTIONAL_ADVICE}") from None
    networks = {**required, **optional}
    if not is_rehearsed:
        return networks, features_of(networks, hardware, items)
    first = np.concatenate(list(sample.values()))
    found = features_of(networks, hardware, [items[row] for row in first])
    counts = [len(rows) for rows in sample.values()]
    by_split = {n: dict(zip(sample, own.split(counts), strict=True)) for n, own in found.items()}
    selected = select(by_split, truth, list(required), seed)
    log.info(selected.reason)
    networks = {name: networks[name] for name in selected.priors}
    rest = np.setdiff1d(np.arange(len(items)), first)
    others = features_of(networks, hardware, [items[row] for row in rest])
    order = torch.from_numpy(np.argsort(np.concatenate([first, rest])))
    return networks, {name: torch.cat([found[name], others[name]])[order] for name in networks}


def features_of(
    networks: Mapping[str, Network], hardware: Hardware, items: list[Example]
) -> dict[str, Tensor]:
    runner = Runner(networks, hardware)
    runner.expect(len(items))
    group = runner.group
    size = hardware.batch_size(max(each.size for each in group.preprocessings))

    def load(task: tuple[Example, Any]) -> Prepared:
        item, image = task
        try:
            return prepare(image, group.preprocessings)
        except UnreadableImage as error:
            raise PvitError(f"Cannot use {item.name}: {error}.") from None

    def join(_: object, prepared: list[Prepared]) -> Pixels:
        return stack(prepared, pin=hardware.device.type == "cuda")

    waiting = iter(items)
    images = batches((item.load() for item in items), size)
    tasks = ([(next(waiting), image) for image in batch] for batch in images)
    features = {name: torch.empty(len(items), each.spec.width) for name, each in networks.items()}
    start = 0
    with progress(", ".join(networks), total=len(items)) as bar:
        for pixels in prefetch_batches(load, tasks, join):
            for name, outputs in runner(pixels).items():
                features[name][start : start + len(outputs)] = outputs.features
            start += len(outputs)
            bar.update(len(outputs))
    for name, own in features.items():
        if not (finite := own.isfinite().all(dim=1)).all():
            image = items[int(finite.int().argmin())].name
            raise PvitError(f"The network {name} gave NaN or infinity for {image}.")
    return features

"""`pvit.fit`: from images to a calibrated detector, with no workspace."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from pvit.bundle.detecting import Bundle, hardware_for
from pvit.calibration import needed
from pvit.effort import Effort, level_of
from pvit.errors import PvitError
from pvit.fitting.assembly import assemble
from pvit.fitting.auto import choose
from pvit.fitting.cut import Known, group_images, new_rows, shuffle_key
from pvit.fitting.examples import Example, Examples, class_list, named, read_examples
from pvit.fitting.far import far_features
from pvit.fitting.features import features_of, load_priors, with_optional_priors
from pvit.fitting.fitter import Fitter
from pvit.fitting.in_memory import Part, cut_parts, head_for, outputs_by_split
from pvit.fitting.keeping import relative_names
from pvit.fitting.own_head import label_outputs
from pvit.fitting.rows import NetworkRows, Rows, SplitRows
from pvit.fitting.splits import USUAL_SHARE, Splitter
from pvit.hardware import Hardware
from pvit.images import decode
from pvit.inputs import is_folder
from pvit.names import KNOWN, check_spellings
from pvit.networks.factories import MODEL
from pvit.networks.from_model import network_from
from pvit.networks.network import Network
from pvit.networks.probe import Transform
from pvit.networks.source import DEFAULT_PRIOR

log = logging.getLogger(__name__)


def fit(
    images: Any,
    labels: Any = None,
    *,
    model: nn.Module | None = None,
    transform: Transform | None = None,
    classes: Any = None,
    calibration: Any = None,
    groups: Any = None,
    priors: str | Sequence[str] | None = None,
    image_size: int | None = None,
    detector: str = "auto",
    false_alarm_rate: float = 0.05,
    find_copies: bool = True,
    class_depth: int = 1,
    new_to_model: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    backend: str = "auto",
    effort: Effort = "auto",
) -> Bundle:
    """Make a detector from known images. It needs no unknown ones, and writes no file.

    Args:
        images: A folder of class folders; or paths, PIL images or uint8 arrays; or a torch Dataset.
        labels: A name or a whole number for each image. With none, all images are one class.
        model: Your classifier. The bundle's classes are then its own answers. Without one, frozen
            `priors` give the features, and a linear head is fitted.
        transform: From a PIL image to the model's input. Default: the Dataset's own.
        classes: Names for integer labels, and for the model's outputs in their order.
        calibration: Known images that set the threshold, in any form of `images`, or as a pair
            `(images, labels)`. A model needs ones that it was not trained on.
        groups: For each image, its patient, video or lot. A group stays in one split.
        priors: One or several of [NAME=]LIBRARY/MODEL[@WEIGHTS]. Default: DINOv2-S, and those
            larger or other priors that help on a sample.
        image_size: The priors' input size in pixels.
        detector: `auto`, a detector such as `knn(k=5)`, or NETWORK/DETECTOR joined by +.
        false_alarm_rate: The share of known images that may be called unknown.
        find_copies: Whether near-copies are found from their pixels, and grouped.
        class_depth: How many levels of folders name a class.
        new_to_model: Set this if the model was not trained on `images`. It then needs no
            `calibration`.
        effort: Which priors are tried beside DINOv2-S: none at `low`, the smaller ones at
            `medium`, all at `high`. `auto` is `high` on a CUDA GPU, and else `medium`.
    """
    needed(false_alarm_rate)
    _check_arguments(
        model, transform, priors or image_size, calibration is not None or new_to_model
    )
    if not isinstance(detector, str):
        raise PvitError('`detector` is text, such as "knn(k=5)" or "mine.py:Nearness".')
    source, classes = read_examples(images, labels, groups, class_depth), class_list(classes)
    held_out = _calibration_images(calibration, class_depth)
    training, unseen = (
        named(each.items, classes, source.class_names) for each in (source, held_out)
    )
    if model is None:
        if training[0].label is None:
            unseen = [item._replace(label=None) for item in unseen]
        names = _class_names(training, unseen)
        networks = load_priors(priors or DEFAULT_PRIOR, image_size, names)
    elif (transform := transform or source.transform) is None:
        raise PvitError("Give `transform=`: your function from a PIL image to the model's input.")
    else:
        networks = {MODEL: network_from(model, transform, decode(training[0].load()), classes)}
        names = networks[MODEL].spec.classes
    hardware = hardware_for(networks, device, precision, backend)
    level = level_of(effort, hardware.device.type)

    training.sort(key=lambda item: shuffle_key(seed, item.digest))
    items, parts = training + unseen, _split(training, unseen, find_copies, false_alarm_rate, seed)
    position = {name: number for number, name in enumerate(names)}
    truth = np.array([position.get(_class_of(item), -1) for item in items])
    if model is None and not priors and detector == "auto":
        networks, features = with_optional_priors(
            networks, level, image_size, hardware, items, truth, parts, seed
        )
    else:
        features = features_of(networks, hardware, items)
    if model is not None:
        given, orders = [item.label for item in items], [source.class_names, held_out.class_names]
        truth = label_outputs(networks[MODEL], features[MODEL], given, len(training), orders)
    splits = {name: part.rows(truth) for name, part in parts.items()}
    if model is not None and training[0].label is None:
        # The model's answers stand in for labels in the fit. They cannot show a rare class.
        members = parts["train"].members
        truth[members] = networks[MODEL].head(features[MODEL][members]).argmax(dim=1).numpy()
        splits["train"] = SplitRows(truth[members], np.empty(0, int))
    rows = Rows(
        names,
        splits,
        {n: _rows_of(e, features[n], truth, names, parts, hardware) for n, e in networks.items()},
        guide=next(iter(networks)),
        image_name=lambda split, row: items[parts[split].members[row]].name,
        val_was_seen=model is not None and not new_to_model,
        calibration_is_cut=not unseen,
    )
    if detector != "auto" and detector.partition("/")[0] not in networks:
        detector = f"{rows.guide}/{detector}"
    fitter = Fitter(rows, hardware.scoring_device)
    choice = choose(fitter, detector, seed)
    paths = [items[row].name for row in parts["train"].members]
    shown = relative_names(paths, [str(images)] if is_folder(images) else [])
    contents = assemble(fitter, choice, false_alarm_rate, seed, names=shown)
    if expectation := contents.manifest.expectation:
        log.info(expectation)
    if choice.rare:
        log.warning(choice.rare)
    return Bundle(contents, {n: networks[n] for n in contents.manifest.networks}, hardware)


def _check_arguments(model: Any, transform: Any, for_priors: Any, has_unseen: bool) -> None:
    if model is None and transform is not None:
        raise PvitError("`transform` serves your `model`. The priors prepare images themselves.")
    if model is not None and for_priors:
        raise PvitError("Give `model`, or `priors` and `image_size`, but not both.")
    if model is not None and not has_unseen:
        raise PvitError(
            "A model scores the images that it was trained on higher than new ones, so they cannot "
            "set the threshold.\nGive images that it has not seen as `calibration=`. If it has not "
            "seen `images` either, set `new_to_model=True`."
        )


def _calibration_images(calibration: Any, class_depth: int) -> Examples:
    if calibration is None:
        return Examples([])
    is_pair = isinstance(calibration, tuple) and len(calibration) == 2
    images, labels = calibration if is_pair else (calibration, None)
    return read_examples(images, labels, None, class_depth)


def _class_names(training: list[Example], unseen: list[Example]) -> list[str]:
    names = sorted({_class_of(item) for item in training})
    check_spellings(names, "the labels")
    if extra := {_class_of(item) for item in unseen if item.label is not None} - set(names):
        raise PvitError(f"`calibration` has the class {min(extra)!r}, which `images` lacks.")
    return names


def _class_of(item: Example) -> str:
    return KNOWN if item.label is None else str(item.label)


def _split(
    training: list[Example], unseen: list[Example], find_copies: bool, rate: float, seed: int
) -> dict[str, Part]:
    """Rows count through `training`, then `unseen`. Those, if any, are all of `calibration`."""
    items, count = training + unseen, len(training)
    known = [Known(item.digest, _class_of(item), item.group) for item in items]
    groups, blank = group_images(known, (item.load() for item in items) if find_copies else None)
    shares: dict[str, float | None] = {"calibration": None, "val": USUAL_SHARE, "test": USUAL_SHARE}
    splitter = Splitter({"val": USUAL_SHARE} if unseen else shares, rate, seed)
    if unseen and len(counted := new_rows(groups[count:], groups[:count], seed)) < needed(rate):
        raise PvitError(
            f"A false-alarm rate of {rate:g} needs {needed(rate)} different `calibration` images "
            f"that have no copy among `images`, and there are {len(counted)}."
        )
    parts = cut_parts(known[:count], groups[:count], blank[:count], splitter)
    return parts | ({"calibration": Part(np.arange(count, len(items)), counted)} if unseen else {})


def _rows_of(
    network: Network,
    features: Tensor,
    labels: np.ndarray,
    classes: list[str],
    parts: dict[str, Part],
    hardware: Hardware,
) -> NetworkRows:
    """Fits a head for a network that has none."""
    if not (own_head := bool(network.spec.classes)):
        network.set_head(head_for(features, labels, parts, len(classes)), classes)
    positions = np.array([*map(network.spec.classes.index, classes), -1])[labels]
    outputs = outputs_by_split(features, network.head, positions, parts)
    specialised = network.spec.is_specialised(own_head)
    far = None if specialised else far_features(network, hardware)
    return NetworkRows(network.spec, network.head, outputs, "frozen", own_head, specialised, far)

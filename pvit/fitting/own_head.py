"""A head that came with its network: match its outputs to the labels, and check that it works."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc
from torch import Tensor

from pvit.errors import PvitError
from pvit.fitting.heads import Sample
from pvit.networks.network import Network

# With fewer calibration images, a weak model could look no better than chance.
ENOUGH_TO_CHECK = 100


def keep_classes(network: Network, own: list[str], wanted: list[str]) -> None:
    """Cut the head, whose outputs `own` names, down to `wanted`. A whole head keeps its order."""
    kept = wanted if len(wanted) < len(own) else own
    position = {name: row for row, name in enumerate(own)}
    network.set_head(network.head.take([position[name] for name in kept]), kept)


def label_outputs(
    network: Network,
    features: Tensor,
    labels: Sequence[int | str | None],
    training: int,
    orders: Iterable[Sequence[str] | None],
) -> np.ndarray:
    """Each label as the number of an output of the user's model; -1 for none.

    The first `training` images and the rest are read apart, since one may have numbers and the
    other names. `orders` are Datasets' classes, which may be the model's order too.
    """
    predicted, own = network.head(features).argmax(dim=1).numpy(), network.spec.classes
    candidates = [own]
    if own == [str(row) for row in range(len(own))]:
        # With no names for the outputs, ImageFolder has most likely numbered the sorted folders.
        folders = sorted({label for label in labels if isinstance(label, str)})
        candidates += [list(each) for each in (*orders, folders) if each and len(each) == len(own)]
    truth = np.full(len(labels), -1)
    for rows, least in ((range(training), 1), (range(training, len(labels)), ENOUGH_TO_CHECK)):
        if not (labelled := [row for row in rows if labels[row] is not None]):
            continue
        readings = [(order, _numbers([labels[n] for n in labelled], order)) for order in candidates]
        if not (whole := [each for each in readings if each[1].min() >= 0]):
            raise PvitError(
                f"The label {labels[labelled[readings[0][1].argmin()]]!r} is none of the model's "
                f"{len(own)} outputs. Name those in their order with `classes=`."
            )
        order, truth[labelled] = max(whole, key=lambda each: (each[1] == predicted[labelled]).sum())
        if len(labelled) >= least:
            sample = Sample(features[labelled].numpy(), truth[labelled])
            advice = "Check `transform`, and the order of `classes`."
            check_accuracy(network, order, sample, "The model", "`classes`", advice, kept=order)
    return truth


def _numbers(labels: Sequence[int | str | None], order: list[str]) -> np.ndarray:
    position: dict[Any, int] = {name: row for row, name in enumerate(order)}
    position |= {row: row for row in range(len(order))}
    return np.array([position.get(label, -1) for label in labels])


def check_accuracy(
    network: Network,
    own: list[str],
    sample: Sample,
    subject: str,
    setting: str,
    advice: str,
    kept: list[str] | None = None,
) -> None:
    """Refuse a head that does far better with its classes reordered, or no better than guessing.

    `own` names the outputs of the whole head, and `kept` those that it has now. The message calls
    the network `subject`, and names the `setting` that holds the order.
    """
    if not (rows := len(sample.labels)):
        return
    kept = kept or network.spec.classes
    classes = len(kept)
    predicted = network.head(torch.from_numpy(sample.features)).argmax(dim=1).numpy()
    right = int((predicted == sample.labels).sum())
    finding = f"{subject} gets {right} of {rows} known images right"
    if rows >= 5 * classes:
        confusion = np.zeros((classes, classes), int)
        np.add.at(confusion, (predicted, sample.labels), 1)
        outputs, labels = linear_sum_assignment(confusion, maximize=True)
        best = int(confusion[outputs, labels].sum())
        if best - right > 3 * np.sqrt(rows - right) and best - right > 0.5 * (rows - right):
            renamed = {kept[output]: kept[n] for output, n in zip(outputs, labels, strict=True)}
            order = [renamed.get(label, label) for label in own]
            counting = order == [str(number) for number in range(len(order))]
            raise PvitError(
                f"{finding}, but {best} with its classes in another order. If that is the "
                f"model's, set {setting} to "
                f"{'numbers' if counting else json.dumps(order, ensure_ascii=False)}"
            )
    if bdtrc(right - 1, rows, 1 / classes) > 0.01 and right < 0.9 * rows:
        raise PvitError(f"{finding}, which is near chance for {classes} classes. {advice}")

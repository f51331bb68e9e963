"""A head that came with its network: match its outputs to the labels, and check that it works."""

import json
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc
from torch import Tensor

from pvit.errors import PvitError
from pvit.fitting.heads import Sample
from pvit.networks.network import Network


def keep_classes(network: Network, own: list[str], wanted: list[str]) -> None:
    """Cut the head, whose outputs `own` names, down to `wanted`. A whole head keeps its order."""
    kept = wanted if len(wanted) < len(own) else own
    position = {name: row for row, name in enumerate(own)}
    network.set_head(network.head.take([position[name] for name in kept]), kept)


def label_outputs(
    network: Network, features: Tensor, labels: Sequence[int | str | None], training: int
) -> np.ndarray:
    """Each label as the number of an output of the user's model; -1 for none.

    The first `training` images check the model. If they have no labels, its answers stand in.
    """
    predicted, own = network.head(features).argmax(dim=1).numpy(), network.spec.classes
    if labels[0] is None:
        return predicted
    distinct = {label for label in labels if label is not None}
    orders: list[dict[int | str, int]] = [{name: row for row, name in enumerate(own)}]
    orders[0] |= {row: row for row in range(len(own))}
    # Where the outputs have no names, ImageFolder has most likely numbered the sorted folders.
    if own == [str(row) for row in range(len(own))] and len(distinct) == len(own):
        orders.append({label: row for row, label in enumerate(sorted(distinct, key=str))})
    readings = [
        np.array([-1 if label is None else order[label] for label in labels])
        for order in orders
        if distinct <= order.keys()
    ]
    if not readings:
        raise PvitError(
            f"The label {min(distinct - orders[0].keys(), key=str)!r} is none of the model's "
            f"{len(own)} outputs. Name those in their order with `classes=`."
        )
    truth = max(readings, key=lambda reading: int((reading == predicted).sum()))
    if not distinct <= orders[0].keys():
        own = [str(label) for label in orders[1]]
    sample = Sample(features[:training].numpy(), truth[:training])
    advice = "Check `transform`, and the order of `classes`."
    check_accuracy(network, own, sample, "The model", "`classes`", advice, kept=own)
    return truth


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

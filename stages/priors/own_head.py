"""Decide whether a prior's own head serves the user's classes, and check its accuracy."""

import json
import logging

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc

from pvit.errors import PvitError
from pvit.fitting.heads import Sample
from pvit.networks.network import Network
from stages.config import Config

log = logging.getLogger(__name__)


def _stated_classes(config: Config, name: str, count: int) -> list[str] | None:
    stated = config.priors[name].classes
    if stated == "numbers":
        return [str(number) for number in range(count)]
    if isinstance(stated, str):
        try:
            lines = config.path(stated).read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise PvitError(f"{stated} is not UTF-8 text. Save it as UTF-8.") from None
        stated = [line.strip() for line in lines if line.strip()]
    if stated is not None and not len(stated) == len(set(stated)) == count:
        raise PvitError(
            f"priors.{name}.classes lists {len(stated)} names, {len(set(stated))} of them "
            f"distinct, but the model's head has {count} classes."
        )
    return stated


def _head_classes(config: Config, name: str, network: Network, wanted: list[str]) -> list[str]:
    count = len(network.spec.classes)
    own = _stated_classes(config, name, count) or network.spec.classes
    if count and not any(own):  # The user's own weights, most likely trained through ImageFolder
        numbers = [str(number) for number in range(count)]
        return wanted if count == len(wanted) else [] if wanted or config.has_train else numbers
    return own


def knows_classes(config: Config, name: str, network: Network, wanted: list[str]) -> bool:
    """Whether the prior came with a head for these classes, whether or not that head is used."""
    return set(wanted) <= set(_head_classes(config, name, network, wanted))


def adopt_own_head(config: Config, name: str, network: Network, wanted: list[str]) -> list[str]:
    """The names of all the head's classes if they cover `wanted`. If not, a head must be fitted.

    With training images the head is cut down to their classes: the others count as unknown. A
    head that stays whole keeps its order.
    """
    count = len(network.spec.classes)
    if not config.priors[name].own_head and config.has_train:
        return []
    stated = _stated_classes(config, name, count)
    own = _head_classes(config, name, network, wanted)
    if not own or (lacking := sorted(set(wanted) - set(own))):
        if stated:
            raise PvitError(f"priors.{name}.classes lacks the images' class {lacking[0]!r}.")
        if not config.has_train:
            which = f"the class {lacking[0]!r}" if own else "these classes"
            raise PvitError(
                f"The prior {name} has no head for {which}. Give training images, so that one "
                f"is fitted, or name its classes in priors.{name}.classes."
            )
        log.info("%s has no head for these %d classes, so one is fitted.", name, len(wanted))
        return []
    kept = wanted if config.has_train and len(wanted) < len(own) else own
    position = {label: row for row, label in enumerate(own)}
    network.set_head(network.head.take([position[label] for label in kept]), kept)
    log.info("%s keeps its own head, for %d of its %d classes.", name, len(kept), count)
    return own


def check_accuracy(name: str, network: Network, own: list[str], sample: Sample) -> None:
    """Refuse a head that does far better with its classes reordered, or no better than guessing.

    `own` names the outputs of the whole head, before it was cut down.
    """
    if not (rows := len(sample.labels)):
        return
    kept = network.spec.classes
    classes = len(kept)
    predicted = network.head(torch.from_numpy(sample.features)).argmax(dim=1).numpy()
    right = int((predicted == sample.labels).sum())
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
                f"The prior {name} gets {right} of {rows} known images right, but {best} with "
                f"its classes in another order. If that is the model's, set priors.{name}.classes "
                f"to {'numbers' if counting else json.dumps(order, ensure_ascii=False)}"
            )
    by_guessing = bdtrc(right - 1, rows, 1 / classes)
    if by_guessing > 0.01 and right < 0.9 * rows:
        raise PvitError(
            f"The prior {name} gets {right} of {rows} known images right, which is near chance "
            f"for {classes} classes. Check priors.{name}: the order of `classes`, and `size`, "
            "`frame`, `crop`, `interpolation`, `mean` and `std`."
        )

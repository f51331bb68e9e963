"""Decide whether a prior's own head serves the user's classes, and check its accuracy."""

import logging

from pvit.errors import PvitError
from pvit.fitting.heads import collect
from pvit.fitting.own_head import check_accuracy, keep_classes
from pvit.networks.network import Network
from stages.common.inference import Inference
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
        log.info("%s has no head for your classes, so one is fitted.", name)
        return []
    keep_classes(network, own, wanted if config.has_train else own)
    kept = len(network.spec.classes)
    log.info("%s keeps its own head, for %d of its %d classes.", name, kept, count)
    return own


def check_own_head(inference: Inference, name: str, own: list[str], splits: list[str]) -> None:
    network = inference.networks[name]
    classes = network.spec.classes
    chunks = (chunk for split in splits for chunk in inference.labelled(name, split, classes))
    sample = collect(chunks, len(classes))
    advice = (
        f"Check priors.{name}: the order of `classes`, and `size`, `frame`, `crop`, "
        "`interpolation`, `mean` and `std`."
    )
    check_accuracy(network, own, sample, f"The prior {name}", f"priors.{name}.classes", advice)

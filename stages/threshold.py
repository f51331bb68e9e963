"""Choose the known images that set the threshold, and those that it is then measured on."""

import logging
from collections.abc import Sequence

import numpy as np
from scipy.stats import mannwhitneyu
from torch import Tensor

from pvit.calibration import needed
from pvit.errors import PvitError
from pvit.networks.spec import NetworkManifest
from stages.catalog import Catalog
from stores.shards import repeated

log = logging.getLogger(__name__)

# Lenient, since a needless change costs only some calibration images; strict before a refusal.
CHANGE_LEVEL, REFUSAL_LEVEL = 0.05, 0.001


def unseen_scores(
    catalog: Catalog, networks: Sequence[str], calibration: Tensor, test: Tensor
) -> tuple[Tensor, Tensor]:
    """The scores that calibrate a bundle of `networks`, and those left to count false alarms on.

    A prior may have been trained on the images that `calibration` is cut from, and then scores
    those higher than new ones. Where that shows, half of `test` takes its place.
    """
    config = catalog.config
    sources = [config.guide if name in config.trained else name for name in networks]
    if not (prior := next((n for n in sources if _may_have_learnt(catalog.manifest(n))), None)):
        return calibration, test
    new = test[np.random.default_rng(config.seed).permutation(_new_rows(catalog))]
    least = 2 * needed(config.bundle.false_alarm_rate)
    advice = f"Give at least {least} images that it has not seen as data.id.test."
    if len(new) < least:
        if len(new) and _chance_of_lead(calibration, new) < REFUSAL_LEVEL:
            raise PvitError(
                f"{prior} seems to have learnt the training images, so they cannot set the "
                f"threshold. {advice}"
            )
        log.warning(
            "If %s was trained on these images, new ones will raise more false alarms than the "
            "rate measured here. %s",
            prior,
            advice,
        )
        return calibration, test
    taken, left = new.tensor_split(2)
    if _chance_of_lead(calibration, taken) >= CHANGE_LEVEL:
        return calibration, test
    log.warning(
        "The training images score higher than `test`: %s has learnt them, or `test` is harder. "
        "So %d images of `test` set the threshold.",
        prior,
        len(taken),
    )
    return taken, left


def _may_have_learnt(prior: NetworkManifest) -> bool:
    """Whether a prior is the user's own or knows their classes, and so may know their images."""
    return prior.own_head or bool(prior.files) or prior.spec.library == "factory"


def _new_rows(catalog: Catalog) -> np.ndarray:
    """The rows of `test` that are not among the training images, nor cut from them."""
    cut = catalog.splits(
        name for name, source in catalog.config.splits.items() if source == "train"
    )
    training = [shard for split in cut.values() for shard in split.shards]
    return np.flatnonzero(~repeated(catalog.split("test").shards, training))


def _chance_of_lead(first: Tensor, second: Tensor) -> float:
    return mannwhitneyu(first, second, alternative="greater").pvalue

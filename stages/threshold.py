"""Choose the known images that set the threshold, and those that it is then measured on."""

import logging
from collections.abc import Sequence

import numpy as np
from scipy.stats import mannwhitneyu
from torch import Tensor

from pvit.calibration import needed
from pvit.errors import PvitError
from stages.config import Config

log = logging.getLogger(__name__)

# Lenient, since a needless change costs only some calibration images.
LEVEL = 0.05


def unseen_scores(
    calibration: Tensor, test: Tensor, priors: Sequence[str], config: Config
) -> tuple[Tensor, Tensor]:
    """The scores that calibrate, and those left to count false alarms on.

    The `priors` came already trained, perhaps on the images that `calibration` is cut from,
    and then score those higher than new ones. Where that shows, half of `test` takes its place.
    """
    if not priors:
        return calibration, test
    if "test" not in config.data.id:
        log.warning(
            "If %s was trained on these images, new ones will raise more false alarms than the "
            "rate measured here. Give images that it has not seen as data.id.test.",
            priors[0],
        )
        return calibration, test
    least = needed(config.bundle.false_alarm_rate)
    order = np.random.default_rng(config.seed).permutation(len(test))
    taken, left = (test[rows] for rows in np.split(order, [max(least, len(test) // 2)]))
    if mannwhitneyu(calibration, taken, alternative="greater").pvalue >= LEVEL:
        return calibration, test
    cause = f"The training images score higher than `test`, as if {priors[0]} had learnt them"
    if not len(left):
        raise PvitError(
            f"{cause}, so they cannot set the threshold. Give more than {least} test images."
        )
    log.info("%s. So %d images of `test` set the threshold.", cause, len(taken))
    return taken, left

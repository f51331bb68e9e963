"""Calibrate the chosen detector on a workspace's splits."""

from collections.abc import Mapping

import numpy as np

from pvit.errors import PvitError
from pvit.fitting.threshold import Calibrated, Scored, calibrate, least_test_images
from stages.common.catalog import Catalog, prior_files, prior_source
from stages.common.groups import compare_test, counted_rows

KNOWN_SPLITS = ("calibration", "test")


def check_own_classifier(catalog: Catalog, name: str) -> None:
    """Refuse a prior that has a head for these classes, if it is the user's and has no test images.

    It was most likely trained on the training images, and so scores them higher than new ones.
    """
    config = catalog.config
    is_own = prior_source(config, name).library == "factory" or (
        prior_files(config, name).keys() - {"classes"}
    )
    if not (is_own and config.has_train) or config.data.new_to_priors:
        return
    new = len(compare_test(config).counted) if "test" in config.data.id else 0
    if new < (least := least_test_images(config.bundle.false_alarm_rate)):
        raise PvitError(
            f"{name} is your own classifier, so the threshold needs at least {least} different "
            f"images that it was not trained on, and data.id.test has {new}.\n"
            "Give them there (`init --test`). If it was not trained on the training images "
            "either, set data.new_to_priors to true."
        )


def calibrated(catalog: Catalog, scores: Mapping[str, np.ndarray]) -> Calibrated:
    """`scores` holds the detector's score of each image of KNOWN_SPLITS."""
    config, classes = catalog.config, catalog.split("train").classes

    def scored(name: str) -> Scored:
        split = catalog.split(name)
        labels = split.labels(classes)
        return Scored(np.arange(split.rows), scores[name], labels).take(counted_rows(config, split))

    rate, separate = config.bundle.false_alarm_rate, "test" in config.data.id
    return calibrate(scored("calibration"), scored("test"), classes, rate, config.seed, separate)

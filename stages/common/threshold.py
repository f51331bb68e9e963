"""Check that a user's own classifier has images to set a threshold on."""

from pvit.errors import PvitError
from pvit.fitting.threshold import min_test_images
from stages.common.catalog import Catalog, prior_source
from stages.common.groups import compare_test


def check_own_classifier(catalog: Catalog, name: str) -> None:
    """Refuse a prior that has a head for these classes, if it is the user's and has no test images.

    It was most likely trained on the training images, and so scores them higher than new ones.
    """
    config = catalog.config
    is_own = config.priors[name].weights or prior_source(config, name).is_users(config.path)
    if not (is_own and config.has_train) or config.data.new_to_priors:
        return
    new = len(compare_test(config).counted) if "test" in config.data.id else 0
    if new < (least := min_test_images(config.bundle.false_alarm_rate)):
        raise PvitError(
            f"{name} is your own classifier, so the threshold needs at least {least} different "
            f"images that it was not trained on, and data.id.test has {new}.\n"
            "Give them there (`init --test`). If it was not trained on the training images "
            "either, set data.new_to_priors to true."
        )

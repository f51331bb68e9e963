"""Load the priors as the settings describe them."""

from pvit.effort import OPTIONAL_ADVICE, level_of, reaches
from pvit.errors import PvitError
from pvit.hardware import Hardware
from pvit.networks.network import Network
from pvit.networks.priors import load_prior
from stages.common.catalog import fitted_frame, prior_frame, prior_source
from stages.config import Config


def load_from_source(config: Config, name: str) -> Network:
    """The prior as its library or the user gives it, not as the workspace saved it."""
    prior, frame = config.priors[name], prior_frame(config, name)
    try:
        return load_prior(
            str(prior_source(config, name)),
            config.path(prior.weights) if prior.weights else None,
            prior.size or config.image_size,
            "own" if frame == "auto" else frame,
            **prior.model_dump(include={"crop", "interpolation", "mean", "std"}),
        )
    except PvitError as error:
        if name not in config.optional_priors:
            raise
        raise PvitError(f"{error}\n{OPTIONAL_ADVICE}") from None


def show_whole_frame(config: Config, name: str, network: Network) -> None:
    """For a prior whose head is fitted: it need not crop, unless the settings ask for that."""
    if prior_frame(config, name) == "auto":
        network.set_frame(fitted_frame(config, name))


def load_for_features(config: Config, name: str) -> Network:
    """The prior as it is run when its head is fitted."""
    network = load_from_source(config, name)
    show_whole_frame(config, name, network)
    return network


def tried_priors(config: Config) -> list[str]:
    """The optional priors that the effort reaches on this machine."""
    level = level_of(config.effort, Hardware.choose(config.runtime.device).device.type)
    return [n for n in config.optional_priors if reaches(level, config.priors[n].try_at or "low")]

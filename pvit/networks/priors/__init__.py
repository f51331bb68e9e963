"""Load a prior from its source, with its own preprocessing, head and class order."""

from pathlib import Path
from typing import Any

import torch

from pvit.errors import PvitError
from pvit.networks.factories import seeded
from pvit.networks.heads import find_head, take_head
from pvit.networks.network import Network
from pvit.networks.priors import from_factory, from_timm, from_torchvision, from_transformers
from pvit.networks.priors.loaded import Loaded
from pvit.networks.probe import preprocessing_difference
from pvit.networks.source import Source
from pvit.networks.spec import NetworkSpec
from pvit.networks.state import read_state
from pvit.preprocessing import Frame, Preprocessing

LOADERS = {
    "timm": from_timm.load,
    "torchvision": from_torchvision.load,
    "transformers": from_transformers.load,
    "factory": from_factory.load,
}
# Two libraries' resizing differs by less than this share of the pixels' values.
PIXEL_TOLERANCE = 0.03


@torch.no_grad()
def load_prior(
    model: str,
    weights: Path | None = None,
    size: int | None = None,
    frame: Frame = "own",
    **style: Any,
) -> Network:
    """Load LIBRARY/NAME. `style` may override `crop`, `interpolation`, `mean` and `std`.

    The network has no classes if the model has no trained head, and classes that are empty
    strings if their names are not known.
    """
    source = Source.parse(model)
    if source.library not in LOADERS:
        raise PvitError(f"The prior {model!r} must start with one of {[f'{k}/' for k in LOADERS]}.")
    style = {key: value for key, value in style.items() if value is not None}
    if frame == "pad" and style.get("crop", 1) < 1:
        raise PvitError(f"The prior {model} has `frame: pad`, which crops nothing. Unset `crop`.")
    state = read_state(weights, source.library) if weights else None
    with seeded():
        try:
            loaded = LOADERS[source.library](source, state, size)
            if not {"mean", "std"} <= style.keys():
                _check_style(model, loaded)
            stated = _preprocessing(loaded.style | style | {"size": loaded.size})
            preprocessing = stated.framed(frame)
            if "crop" in style:
                preprocessing = preprocessing.model_copy(update={"resize": stated.resize})
            pixels = torch.randn(1, 3, loaded.size, loaded.size)
            loaded.model.eval()
            cut = find_head(loaded.model, pixels) if loaded.has_head else []
            head = take_head(loaded.model, cut)
            width = head.weight.shape[1] if head else loaded.model(pixels).numel()
        except PvitError:
            raise
        except Exception as error:  # A hub, a library or the user's code: any of them may fail.
            cause = " ".join(str(error).split())[:300]
            action = f"loaded with {weights}" if weights else "downloaded or built"
            raise PvitError(
                f"The prior {model} cannot be {action}. {type(error).__name__}: {cause}"
            ) from error
    spec = NetworkSpec(
        library=source.library,
        architecture=loaded.architecture,
        arguments=loaded.arguments,
        cut=cut,
        preprocessing=preprocessing,
        width=width,
    )
    network = Network(spec, loaded.model, loaded.factories)
    if head and loaded.head_is_trained:
        network.set_head(head, loaded.classes or [""] * len(head.weight))
    return network


def _preprocessing(style: dict[str, Any]) -> Preprocessing:
    fields = {key: value for key, value in style.items() if key != "crop"}
    return Preprocessing(resize=int(style["size"] / min(1.0, style["crop"]) + 1e-6), **fields)


def _check_style(model: str, loaded: Loaded) -> None:
    """Refuse a model whose library prepares images in a way that we did not read correctly."""
    ours = _preprocessing(loaded.style)
    if loaded.transform and preprocessing_difference(ours, loaded.transform) > PIXEL_TOLERANCE:
        raise PvitError(
            f"The library of {model} gives other pixels than pvit, which read its preprocessing "
            f"as: {ours}. State it yourself: set the prior's `mean` and `std`, and if need be "
            "`frame` and `crop`."
        )

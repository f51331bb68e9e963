"""The model that a function of the user's returns."""

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from pvit.networks.factories import call, code_digest, import_factory
from pvit.networks.priors.loaded import Loaded
from pvit.networks.source import Source
from pvit.networks.state import State, load_state

IMAGENET_SIZE = 224
IMAGENET_STYLE = {
    "size": IMAGENET_SIZE,
    "crop": 0.875,
    "interpolation": "bilinear",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}


def load(source: Source, state: State | None, size: int | None) -> Loaded:
    name, factory = import_factory(source.model)
    model = call(name, factory)
    if state is not None:
        load_state(model, state)
    function = source.function or source.name
    return Loaded(
        model,
        function,
        size or IMAGENET_SIZE,
        IMAGENET_STYLE,
        transform=None,
        arguments={"code": code_digest(factory, model)},
        classes=[str(label) for label in getattr(model, "classes", [])] or None,
        factories={function: factory},
    )

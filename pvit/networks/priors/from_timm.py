"""A timm model, with published weights or the user's."""

from typing import Any

import timm
from timm.data import create_transform, infer_imagenet_subset, resolve_data_config

from pvit.networks.architectures import NoRandomInit
from pvit.networks.priors.loaded import Loaded, count_classes, unknown_name, wordnet_ids
from pvit.networks.source import Source
from pvit.networks.state import State

DINOV2_SIZE = 224  # Its own 518 px costs six times as much.


def load(source: Source, state: State | None, size: int | None) -> Loaded:
    # timm builds a model from a deprecated name, but keeps its settings under the current one.
    name = timm.models.get_deprecated_models().get(source.name) or source.name
    known = timm.models.list_pretrained()
    if not timm.is_model(name) or ("." in source.name and name not in known):
        raise unknown_name("timm", name, known)
    settings = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    own_size = settings.input_size[-1]
    size = size or (DINOV2_SIZE if "dinov2" in name else own_size)
    arguments: dict[str, Any] = {"img_size": size} if settings.fixed_input_size else {}
    overlay = {}
    if state is not None:
        count = count_classes(lambda n: timm.create_model(name, num_classes=n), state)
        overlay = {"state_dict": state, "num_classes": count, "custom_load": False}
        arguments["num_classes"] = count
    with NoRandomInit():
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **arguments)
    model.pretrained_cfg.pop("state_dict", None)  # It would stay in memory, and be copied.
    subset = infer_imagenet_subset(model)
    # Published weights with no names for their outputs match none of the user's classes.
    unnamed = [f"{name} output {number}" for number in range(model.num_classes)]
    stock = settings.label_names or (wordnet_ids(subset) if subset else unnamed)
    crop = min(1.0, settings.crop_pct)  # Past 1, timm adds a black border, and we do not.
    style = {
        "size": own_size,
        "crop": crop,
        "squash": settings.crop_mode == "squash",
        "pad": settings.crop_mode == "border",
        "interpolation": settings.interpolation,
        "mean": settings.mean,
        "std": settings.std,
    }
    square = {"input_size": (3, own_size, own_size), "crop_pct": crop}
    transform = create_transform(**resolve_data_config(square, model=model))
    arguments["num_classes"] = model.num_classes
    classes = stock if state is None else None
    return Loaded(model, name, size, style, transform, arguments, classes, model.num_classes > 0)

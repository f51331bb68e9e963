"""A torchvision classifier, with published weights or the user's."""

from typing import Any

from torchvision import models

from pvit.errors import PvitError
from pvit.networks.architectures import AUXILIARY_HEADS, torchvision_model
from pvit.networks.priors.loaded import Loaded, count_classes, unknown_name, wordnet_ids
from pvit.networks.source import Source
from pvit.networks.state import State, load_state


def load(source: Source, state: State | None, size: int | None) -> Loaded:
    architecture, _, tag = source.name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise unknown_name("torchvision", architecture, known)
    published = models.get_model_weights(architecture).__members__
    if (tag := tag or "DEFAULT") not in published:
        raise PvitError(f"The weights of torchvision's {architecture} are {list(published)}.")
    transform = published[tag].transforms()
    own_size = transform.crop_size[0]
    size = size or own_size
    style = {
        "size": own_size,
        "crop": own_size / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    arguments: dict[str, Any] = {}
    classes = None
    if state is None:
        stock = models.get_model(architecture, weights=published[tag])
        state, classes = stock.state_dict(), wordnet_ids()
        if architecture in AUXILIARY_HEADS:
            arguments = {"transform_input": stock.transform_input, "aux_logits": stock.aux_logits}
    elif auxiliary := AUXILIARY_HEADS.get(architecture):
        # A model fine-tuned from the published weights rescales its input as they do. Auxiliary
        # heads serve only training, and may be absent or still have ImageNet's classes.
        arguments = {"transform_input": True, "aux_logits": False}
        state = {key: value for key, value in state.items() if not key.startswith(auxiliary)}
    count = count_classes(lambda n: torchvision_model(architecture, num_classes=n), state)
    arguments["num_classes"] = count
    if architecture.startswith("vit_"):
        arguments["image_size"] = size
        patch = state["conv_proj.weight"].shape[-1]
        state = models.vision_transformer.interpolate_embeddings(size, patch, state)
    model = torchvision_model(architecture, **arguments)
    load_state(model, state)
    return Loaded(model, architecture, size, style, transform, arguments, classes)

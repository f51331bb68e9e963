"""A `Network` from a classifier in memory, which gives that classifier's own logits."""

import copy
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.networks.architectures import NoRandomInit, build
from pvit.networks.factories import MODEL, TRANSFORM, seeded
from pvit.networks.folding import light_copy
from pvit.networks.heads import find_head, take_head
from pvit.networks.network import Network
from pvit.networks.probe import Transform, difference
from pvit.networks.spec import NetworkSpec
from pvit.networks.state import load_state
from pvit.networks.transforms import preprocessing_for
from pvit.outputs import Head

log = logging.getLogger(__name__)


@torch.no_grad()
def network_from(
    model: nn.Module, transform: Transform, example: Image.Image, classes: list[str] | None
) -> Network:
    """The model is copied, and never changed. Without `classes`, numbers name its outputs."""
    if not isinstance(model, nn.Module):
        raise PvitError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if isinstance(model, torch.jit.ScriptModule):
        raise PvitError(
            "A TorchScript model hides its layers. Give the module that it was made from."
        )
    # A model may keep activations from its last pass, which cannot be copied with their graph.
    kept = (value for layer in model.modules() for value in vars(layer).values())
    detached = {id(each): each.detach().clone() for each in kept if isinstance(each, Tensor)}
    whole = copy.deepcopy(model, detached).cpu().float().eval()
    example, pixels, logits = _trial(whole, transform, example)
    spec = NetworkSpec(
        library="factory",
        architecture=MODEL,
        preprocessing=preprocessing_for(transform, example),
    )
    factories: dict[str, Any] = {TRANSFORM: transform} if spec.preprocessing.transform_mode else {}
    if not (named := _named(spec, whole, pixels, logits)):
        factories[MODEL] = lambda: copy.deepcopy(whole)
    body, count = light_copy(whole), logits.shape[1]
    try:
        cut = find_head(body, pixels)
    except PvitError:
        log.warning(
            "The model's output does not come straight from a linear layer, so the detector reads "
            "only that output. Without a final softmax, it would catch more."
        )
        cut = []
    head = take_head(body, cut) or Head(torch.eye(count), torch.zeros(count))
    probabilities = not cut and logits.min() >= 0 and abs(float(logits.sum()) - 1) < 1e-4
    changes = {"cut": cut, "width": head.weight.shape[1], "probabilities": bool(probabilities)}
    spec = (named or spec).model_copy(update=changes)
    network = Network(spec, body, factories)
    names = classes or [str(number) for number in range(count)]
    if not len(names) == len(set(names)) == count:
        raise PvitError(f"`classes` must name each of the model's {count} outputs once.")
    network.set_head(head, names)
    return network


def _trial(
    model: nn.Module, transform: Transform, image: Image.Image
) -> tuple[Image.Image, Tensor, Tensor]:
    """The image in colour or in grey, whichever the two work on; and its pixels and logits."""
    causes = []
    for mode in ("RGB", "L"):
        try:
            pixels = torch.as_tensor(transform(image.convert(mode))).float()[None]
            logits = model(pixels)
        except Exception as error:  # The user's code may raise anything.
            causes.append(error)
            continue
        if pixels.ndim != 4:
            raise PvitError("The transform must give a tensor of shape (channels, height, width).")
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1):
            raise PvitError(
                "The model must return a tensor with one logit for each of two or more classes. "
                "Wrap it in a module that does."
            )
        return image.convert(mode), pixels, logits
    raise PvitError(
        f"`model(transform(image)[None])` fails on a PIL image. {type(causes[0]).__name__}: "
        f"{' '.join(str(causes[0]).split())[:300]}"
    ) from causes[0]


def _named(
    spec: NetworkSpec, model: nn.Module, pixels: Tensor, logits: Tensor
) -> NetworkSpec | None:
    """The spec by which timm or torchvision rebuilds this very model, so no code is needed."""
    if pixels.shape[1:] != (3, spec.preprocessing.size, spec.preprocessing.size):
        return None
    for library, architecture, arguments in _guesses(model, spec.preprocessing.size):
        arguments = arguments | {"num_classes": logits.shape[1]}
        named = spec.model_copy(
            update={"library": library, "architecture": architecture, "arguments": arguments}
        )
        with suppress(PvitError, RuntimeError, TypeError, AssertionError), seeded():
            with NoRandomInit():
                rebuilt = build(named).eval()
            load_state(rebuilt, model.state_dict())
            if difference(rebuilt(pixels), logits) < 1e-5:
                return named
    return None


def _guesses(model: nn.Module, size: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    settings = getattr(model, "pretrained_cfg", None)
    if isinstance(settings, dict) and "architecture" in settings:
        sized = {"img_size": size} if settings.get("fixed_input_size") else {}
        yield "timm", settings["architecture"], sized
    models, weights = torchvision.models, sum(each.numel() for each in model.parameters())
    family = [
        name
        for name in models.list_models(models)
        if models.get_model_builder(name).__module__ == type(model).__module__
    ]

    def mismatch(name: str) -> int:
        return abs(models.get_model_weights(name)["DEFAULT"].meta["num_params"] - weights)

    for name in sorted(family, key=mismatch)[:4]:
        arguments: dict[str, Any] = {"image_size": size} if name.startswith("vit_") else {}
        flags = ("aux_logits", "transform_input")
        yield (
            "torchvision",
            name,
            arguments | {f: getattr(model, f) for f in flags if hasattr(model, f)},
        )

"""Split any classifier into a body and the linear head that ends it."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.networks.folding import light_copy
from pvit.outputs import Head


def _weight(layer: nn.Module) -> Tensor:
    return layer.get_parameter("weight").detach().flatten(1)


def take_head(model: nn.Module, names: Sequence[str]) -> Head | None:
    """Take the named layers out of `model`, which then gives their inputs, and return them.

    Two layers are a distilled model's two heads, whose outputs it averages. Each one's input is
    padded into its own half of the features, so that the model's average joins them.
    """
    if not names:
        return None
    layers = [model.get_submodule(name) for name in names]
    weights = [_weight(layer) for layer in layers]
    stand_ins: list[nn.Module] = [nn.Identity()]
    if len(layers) == 2:
        first, second = (weight.shape[1] for weight in weights)
        stand_ins = [nn.ZeroPad1d((0, second)), nn.ZeroPad1d((first, 0))]
    for name, stand_in in zip(names, stand_ins, strict=True):
        model.set_submodule(name, stand_in)
    zeros = torch.zeros(len(weights[0]))
    biases = [dict(layer.named_parameters()).get("bias", zeros).detach() for layer in layers]
    return Head(torch.cat(weights, dim=1), torch.stack(biases).mean(dim=0))


@torch.no_grad()
def find_head(model: nn.Module, pixels: Tensor) -> list[str]:
    """The names of the layers for which `features @ W.T + b` equals the model's own logits."""
    ran: list[str] = []
    hooks = [
        layer.register_forward_hook(partial(lambda name, *_: ran.append(name), name))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) or not any(layer.children())
    ]
    logits = model(pixels)
    for hook in hooks:
        hook.remove()
    linear = [name for name in ran if isinstance(model.get_submodule(name), nn.Linear | nn.Conv2d)]
    for names in (linear[-1:], linear[-2:]):
        body = light_copy(model)
        try:
            head = take_head(body, names)
            features = body(pixels).reshape(len(pixels), -1)
            if head and torch.allclose(head(features), logits, 1e-3, 1e-3):
                return names
        except (RuntimeError, TypeError, AttributeError):
            continue
    last = takewhile(lambda name: name not in linear, reversed(ran))
    if linear and (after := [type(model.get_submodule(name)).__name__ for name in last]):
        raise PvitError(
            f"The model's last linear layer is followed by {', '.join(reversed(after))}. The "
            "detectors need logits that come straight from a linear layer."
        )
    raise PvitError(
        "The model's output is not that of a final linear layer. It must return finite logits, "
        "with no softmax after them."
    )

"""The state of an unfinished training run: weights, optimiser moments and curves so far."""

import logging
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from pvit.files import file_digest, replacing
from pvit.manifest import Manifest, StaleError
from pvit.networks.spec import Curves

log = logging.getLogger(__name__)

STATE_FILE = "state.safetensors"


class Checkpoint(Manifest):
    step: int
    curves: Curves
    digest: str


def save_checkpoint(
    folder: Path,
    inputs: str,
    step: int,
    curves: Curves,
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
) -> None:
    state = {
        f"{name}/{part}": tensor.detach().cpu().contiguous()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        for part, tensor in {"value": parameter, **optimiser.state[parameter]}.items()
    }
    with replacing(folder) as new:
        new.mkdir()
        (new / STATE_FILE).write_bytes(save(state))
        digest = file_digest(new / STATE_FILE)
        Checkpoint(fingerprint=inputs, step=step, curves=curves, digest=digest).write(new)


def load_checkpoint(
    folder: Path, inputs: str, model: nn.Module, optimiser: torch.optim.Optimizer
) -> Checkpoint | None:
    """Restore the run that had these `inputs`, if an intact checkpoint of it is there."""
    try:
        checkpoint = Checkpoint.read(folder, "", expect=inputs)
        intact = file_digest(folder / STATE_FILE) == checkpoint.digest
    except (StaleError, FileNotFoundError):
        return None
    if not intact:
        log.warning("The checkpoint %s is damaged; training starts again.", folder)
        return None
    parameters = dict(model.named_parameters())
    for key, tensor in load_file(folder / STATE_FILE).items():
        name, part = key.split("/")
        if part == "value":
            parameters[name].data.copy_(tensor)
        else:
            optimiser.state[parameters[name]][part] = tensor.to(parameters[name].device, copy=True)
    return checkpoint

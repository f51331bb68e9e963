"""Read state dicts from users' files, and load them into models."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from torch import Tensor, nn

from pvit.errors import PvitError

State = dict[str, Tensor]


def read_state(path: Path, library: str) -> State:
    """A state dict, also from within the checkpoints that training loops usually write."""
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
    except (
        OSError,
        RuntimeError,
        EOFError,
        AttributeError,
        pickle.UnpicklingError,
        SafetensorError,
    ):
        raise PvitError(
            f"{path} is missing, or is no plain state dict. Save one with "
            "`torch.save(model.state_dict(), path)`."
        ) from None
    state = state.get("model_state_dict", state)
    state.pop("n_averaged", None)  # The step count of an AveragedModel
    # DataParallel, torch.compile and Lightning; a factory's model may have a `model` of its own.
    for prefix in ("module.", "_orig_mod.", *["model."] * (library != "factory")):
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def load_state(model: nn.Module, state: State) -> None:
    """Load a plain dictionary, which lacks the layers' version numbers that MNASNet insists on.

    Where keys are missing, the inner layers get none, so that they can convert an old format.
    """
    own: Any = model.state_dict()
    versioned: Any = OrderedDict(state)
    versioned._metadata = own._metadata if own.keys() <= state.keys() else {"": own._metadata[""]}
    model.load_state_dict(versioned)

"""Networks made ready for inference, on the back end that suits the job."""

import copy
import platform
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pvit.hardware import Hardware
from pvit.networks.batches import Pixels, run_batch
from pvit.networks.compiled import CompiledStep
from pvit.networks.folding import light_copy
from pvit.networks.group import NetworkGroup
from pvit.networks.network import Network
from pvit.networks.vit import ViTBody
from pvit.outputs import Outputs

# Core-seconds, fitted to `python -m benchmarks backends`. Starting OpenVINO costs some for each
# network and some for each parameter; it then saves some for each parameter on an image of 224 px.
START_A_NETWORK = 2.0
START_A_PARAMETER = 1.5e-8
SAVED_IN_A_VIT = {torch.float32: 2e-9, torch.bfloat16: 4e-10}
SAVED_ELSEWHERE = 2e-10


class Runner:
    """Runs networks on batches of prepared images. Threads may share one.

    On an x86 CPU the back end `auto` changes from torch to OpenVINO once the images so far, with
    those that `expect` announces, repay its start. That depends on counts and never on a clock, so
    the same job gives the same numbers. A network that is the user's own code stays with torch.
    """

    def __init__(self, networks: Mapping[str, Network], hardware: Hardware) -> None:
        self.networks, self.hardware = dict(networks), hardware
        self.group = NetworkGroup({n: each.for_inference(hardware) for n, each in networks.items()})
        """Always in torch, so that it can be copied and exported whatever has run before."""
        self.running = self.group
        """The same, with the steps that OpenVINO has taken over."""
        self._lock = threading.Lock()
        self._seen = 0
        self._waiting = {n: each for n, each in networks.items() if _may_compile(each, hardware)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Locks and compiled models cannot be copied, so a copy starts afresh."""
        return type(self), (self.networks, self.hardware)

    def __call__(self, pixels: Pixels, prior_logits: Tensor | None = None) -> dict[str, Outputs]:
        """Each network's outputs. `prior_logits` serve those whose prior is not among them."""
        rows = len(next(iter(pixels.values())))
        self.expect(rows)
        self._seen += rows
        return run_batch(self.running, pixels, prior_logits)

    def expect(self, images: int) -> None:
        """Announce this many more images, so that a large job is compiled from its first batch."""
        with self._lock:
            if self._waiting and self._repays(self._seen + images):
                self.running, self._waiting = self._compiled(), {}

    def _compiled(self) -> NetworkGroup:
        exact = NetworkGroup({name: _in_float32(each) for name, each in self.networks.items()})
        group = copy.copy(self.group)
        group.steps = self.group.steps | {
            (name, part): CompiledStep(name, exact.steps[name, part], eager, self.hardware.dtype)
            for (name, part), eager in self.group.steps.items()
            if name in self._waiting
        }
        return group

    def _repays(self, images: int) -> bool:
        if self.hardware.backend == "openvino":
            return True
        start = saved = 0.0
        for network in self._waiting.values():
            parameters = sum(weight.numel() for weight in network.body.parameters())
            area = (network.spec.preprocessing.size / 224) ** 2
            start += START_A_NETWORK + START_A_PARAMETER * parameters
            is_vit = isinstance(network.body, ViTBody)
            rate = SAVED_IN_A_VIT[self.hardware.dtype] if is_vit else SAVED_ELSEWHERE
            saved += images * area * rate * parameters
        return saved / torch.get_num_threads() >= start


def _may_compile(network: Network, hardware: Hardware) -> bool:
    """A user's own code may branch on the pixels, which tracing would miss."""
    if hardware.device.type != "cpu" or network.spec.library == "factory":
        return False
    if hardware.backend == "auto":
        return platform.machine() in ("x86_64", "AMD64") and find_spec("openvino") is not None
    return hardware.backend == "openvino"


def _in_float32(network: Network) -> Network:
    return light_copy(network).eval().place(Hardware(torch.device("cpu"), torch.float32))

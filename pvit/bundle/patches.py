"""Read the patches of any network: a ViT's tokens, or the cells of a CNN's last feature map."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pvit.detectors.numerics import unit
from pvit.hardware import Hardware
from pvit.networks.batches import stack
from pvit.networks.network import Network
from pvit.preprocessing import Prepared

# A ViT has at most this many class, distillation and register tokens before its patches.
MAX_PREFIX_TOKENS = 8


class PatchReader:
    """Reads one image at a time, at the last layer whose every patch moves the features.

    That is a CNN's last feature map, and in a ViT what the last attention reads. The network is
    copied, so that the bundle's own is never hooked.
    """

    def __init__(self, network: Network, prior: Network | None, hardware: Hardware) -> None:
        """`prior` gives the logits for the network's prior token, if it has one."""
        hardware = Hardware(hardware.scoring_device, hardware.dtype)
        with torch.inference_mode(False):
            self._network = network.for_inference(hardware)
            self._prior = prior.for_inference(hardware) if prior else None
        self.preprocessings = [each.spec.preprocessing for each in (network, prior) if each]
        self._layers: list[nn.Module] | None = None
        self._lock = threading.Lock()

    def read(self, image: Prepared) -> tuple[Tensor, Tensor | None]:
        """The features (width,), and the patches (rows, columns, D) if the network has any."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            features, outputs = self._run(image, self._patch_layers(image))
        return features.cpu(), self._grid(outputs[-1][1], image) if outputs else None

    def pull(self, image: Prepared, target: Tensor) -> Tensor:
        """How far each patch (rows, columns) turns the features away from `target` (width,).

        With `d = 1 − cos(features, target)`, patch p gets `(x_p − mean(x)) · ∂d/∂x_p`: to first
        order, how much nearer the target the image would be if p were like its average patch.
        """
        with self._lock, torch.inference_mode(False), torch.enable_grad():
            features, outputs = self._run(image, self._patch_layers(image))
            cosine = unit(features[None]) @ unit(target[None].clone()).to(features).T
            (slope,) = torch.autograd.grad(-cosine.sum(), output := outputs[-1][1])
        patches, slopes = (self._grid(each, image) for each in (output, slope))
        assert patches is not None and slopes is not None
        return ((patches - patches.mean(dim=(0, 1))) * slopes).sum(dim=2)

    @torch.enable_grad()
    def _patch_layers(self, image: Prepared) -> list[nn.Module]:
        """The one layer that is read, or none."""
        if self._layers is None:
            features, outputs = self._run(image, list(self._network.body.modules()))
            self._layers = []
            if outputs and features.requires_grad:
                # Any uneven sum will do. A layer norm would keep an even one constant.
                total = features @ torch.arange(len(features)).to(features).cos()
                slopes = torch.autograd.grad(total, [o for _, o in outputs], allow_unused=True)
                for (layer, _), slope in zip(outputs, slopes, strict=True):
                    grid = self._grid(slope, image)
                    if grid is not None and grid.any(dim=2).all():
                        self._layers = [layer]
        return self._layers

    def _run(
        self, image: Prepared, layers: Sequence[nn.Module]
    ) -> tuple[Tensor, list[tuple[nn.Module, Tensor]]]:
        """The features, and each output of these layers that holds patches, in order."""
        pixels, outputs = stack([image]), []

        def keep(layer: nn.Module, _: Any, output: Any) -> Any:
            if self._grid(output, image) is None:
                return output
            outputs.append((layer, output.requires_grad_(torch.is_grad_enabled())))
            return output.clone()  # The next layer may work in place.

        logits = self._prior(pixels[self.preprocessings[1]]).logits if self._prior else None
        with ExitStack() as hooks:
            for layer in layers:
                if not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
                    hooks.enter_context(layer.register_forward_hook(keep))
            return self._network(pixels[self.preprocessings[0]], logits).features[0], outputs

    def _grid(self, output: Any, image: Prepared) -> Tensor | None:
        """A layer's output as float32 patches on the CPU, if it has their shape."""
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return None
        height, width = image[self.preprocessings[0]].shape[:2]
        layouts = []
        if output.ndim == 4 and len(output) == 1:
            layouts = [output[0].permute(1, 2, 0), output[0]]
        elif output.ndim == 3 and len(output) == 1:
            tokens = output[0, :-1] if self._network.spec.token else output[0]
            rows = math.isqrt(len(tokens) * height // width)
            columns = rows * width // height
            if 0 <= (prefix := len(tokens) - rows * columns) <= MAX_PREFIX_TOKENS:
                layouts = [tokens[prefix:].reshape(rows, columns, tokens.shape[1])]
        for grid in layouts:
            rows, columns = grid.shape[:2]
            if min(rows, columns) > 1 and abs(rows * width - columns * height) < max(height, width):
                return grid.detach().float().cpu()
        return None

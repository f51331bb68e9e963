"""The one type behind priors, PViT and ViPER."""

import hashlib
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint
from pvit.hardware import Hardware, keep_freed_memory
from pvit.networks.architectures import Factories, NoRandomInit, build
from pvit.networks.folding import fold_batch_norms, light_copy
from pvit.networks.heads import take_head
from pvit.networks.spec import WEIGHTS_FILE, NetworkManifest, NetworkSpec
from pvit.networks.vit import ViTBody, is_plain_vit
from pvit.outputs import Head, Outputs
from pvit.versioning import stable_dump


class Network(nn.Module):
    """uint8 images (N, H, W, 3), as `spec.preprocessing` makes them, to `Outputs`."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: NetworkSpec, model: nn.Module) -> None:
        """`model` is the library's, with its head already taken out."""
        super().__init__()
        self.spec = spec
        plain = is_plain_vit(model, spec.preprocessing.size)
        self.body = ViTBody(model, spec.token, len(spec.classes)) if plain else model
        self.weight = nn.Parameter(torch.zeros(len(spec.classes), spec.width))
        self.bias = nn.Parameter(torch.zeros(len(spec.classes)))
        self.precision = torch.float32
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(spec.preprocessing, name))
            self.register_buffer(name, values, persistent=False)
        self.eval()

    @property
    def head(self) -> Head:
        return Head(self.weight.detach(), self.bias.detach())

    def set_head(self, head: Head, classes: list[str]) -> None:
        self.weight, self.bias = (nn.Parameter(part.to(self.weight).clone()) for part in head)
        self.spec = self.spec.model_copy(update={"classes": classes})

    def forward(self, images: Tensor, prior_logits: Tensor | None = None) -> Outputs:
        pixels = self.normalise(images)
        with self.autocast():
            features = self.body(pixels, prior_logits) if self.spec.token else self.body(pixels)
        return self.outputs(features, prior_logits)

    def normalise(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) floats on the network's device. Only the uint8 pixels travel there."""
        images = images.to(self.mean.device, non_blocking=self.mean.is_cuda)  # Unsafe on MPS
        pixels = (images - self.mean) / self.std
        channels_last = pixels.permute(0, 3, 1, 2)
        # A user's own model may call `view`, which needs the standard layout.
        return channels_last.contiguous() if self.spec.library == "factory" else channels_last

    def autocast(self) -> torch.autocast:
        reduced = self.precision != torch.float32
        return torch.autocast(self.mean.device.type, torch.bfloat16, enabled=reduced)

    def outputs(self, features: Tensor, prior_logits: Tensor | None = None) -> Outputs:
        """The head works in float32, whatever the body's precision."""
        features = features.reshape(-1, self.spec.width).float()  # A model may squeeze one image.
        logits = nn.functional.linear(features, self.weight, self.bias)
        return Outputs(logits, features, prior_logits)

    def place(self, hardware: Hardware) -> Self:
        self.precision = hardware.dtype
        keep_freed_memory()
        return self.to(hardware.device)

    def for_inference(self, hardware: Hardware) -> Self:
        """A copy with the weights converted once, and not at each call. It cannot be saved."""
        fast = light_copy(self).eval()
        if self.spec.library == "factory":
            return fast.place(hardware)
        size, random = self.spec.preprocessing.size, torch.Generator().manual_seed(0)
        pixels = torch.randn(1, 3, size, size, generator=random).to(fast.mean.device)
        fast.body = fold_batch_norms(fast.body, pixels)
        for layer in fast.place(hardware).body.modules():
            if isinstance(layer, nn.Conv2d):
                weight = layer.weight.to(hardware.dtype, memory_format=torch.channels_last)
                layer.weight.data = weight
            elif isinstance(layer, nn.Linear) and isinstance(fast.body, ViTBody):
                layer.to(hardware.dtype)
        return fast

    def body_fingerprint(self) -> str:
        """Stands for the function from an image to its features: a new head leaves it as it is."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.body.state_dict().items()):
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        spec = stable_dump(self.spec, exclude={"classes"})
        return fingerprint(spec, digest.hexdigest())

    def save(self, folder: Path, inputs: str, **origin: Any) -> NetworkManifest:
        """Write the weights, then the manifest, whose fingerprint is `inputs`."""
        state = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self.state_dict().items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        try:
            save_file(state, path := folder / WEIGHTS_FILE)
        except SafetensorError as error:  # Such as a full disk
            raise OSError(f"Cannot write the weights. {error}") from None
        digest = file_digest(path)
        manifest = NetworkManifest(fingerprint=inputs, spec=self.spec, weights=digest, **origin)
        manifest.write(folder)
        # safetensors lets only the owner read it. Some file systems have no modes.
        with suppress(OSError):
            shutil.copymode(folder / manifest.FILE, path)
        return manifest

    @classmethod
    def load(cls, folder: Path, remedy: str, factories: Factories | None = None) -> Self:
        """Rebuild a saved network offline. `remedy` ends the error for a damaged one."""
        manifest = NetworkManifest.read(folder, remedy)
        manifest.verify(folder, remedy)
        # A user's own model may keep random values outside its state dict.
        with nullcontext() if manifest.spec.library == "factory" else NoRandomInit():
            model = build(manifest.spec, factories)
        try:
            take_head(model, manifest.spec.cut)
            network = cls(manifest.spec, model)
            network.load_state_dict(load_file(folder / WEIGHTS_FILE))
        except (RuntimeError, AttributeError):
            name = manifest.spec.architecture
            raise PvitError(f"The weights in {folder} do not fit the model {name}.") from None
        return network

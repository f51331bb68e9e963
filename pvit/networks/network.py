"""The one type behind priors, PViT and ViPER."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint
from pvit.hardware import Hardware, keep_freed_memory
from pvit.networks.architectures import NoRandomInit, build
from pvit.networks.factories import MODEL, Factories, candidates, with_transform
from pvit.networks.folding import fold_batch_norms, light_copy
from pvit.networks.heads import take_head
from pvit.networks.precision import WITHOUT_TF32
from pvit.networks.probe import difference, probe_image
from pvit.networks.spec import WEIGHTS_FILE, NetworkManifest, NetworkSpec
from pvit.networks.state import load_state
from pvit.networks.vit import ViTBody, is_plain_vit
from pvit.outputs import Head, Outputs
from pvit.preprocessing import Frame
from pvit.versioning import stable_dump

# In float32, two CPUs' outputs differ by far less than this share.
PROBE_TOLERANCE = 1e-3
PROBE_VALUES = 32


class Network(nn.Module):
    """uint8 images (N, H, W, 3), as `spec.preprocessing` makes them, to `Outputs`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, spec: NetworkSpec, model: nn.Module, factories: Factories | None = None
    ) -> None:
        """`model` is the library's, with its head already taken out. `factories` rebuild it."""
        super().__init__()
        self.spec, self.factories = spec, factories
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

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def channels_last(self) -> bool:
        """Faster, but a user's model may call `view`, and on MPS slices of it give wrong values."""
        return self.spec.library != "factory" and self.device.type != "mps"

    def set_frame(self, frame: Frame) -> None:
        framed = self.spec.preprocessing.framed(frame)
        self.spec = self.spec.model_copy(update={"preprocessing": framed})

    def set_head(self, head: Head, classes: list[str]) -> None:
        self.weight, self.bias = (nn.Parameter(part.to(self.weight).clone()) for part in head)
        self.spec = self.spec.model_copy(update={"classes": classes})

    def forward(self, images: Tensor, prior_logits: Tensor | None = None) -> Outputs:
        return self.outputs(self.features(images, prior_logits), prior_logits)

    def features(self, images: Tensor, prior_logits: Tensor | None = None) -> Tensor:
        pixels = self.normalise(images)
        with self.autocast():
            return self.body(pixels, prior_logits) if self.spec.token else self.body(pixels)

    def normalise(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) floats on the network's device. Only the uint8 pixels travel there."""
        images = images.to(self.mean.device, non_blocking=self.mean.is_cuda)  # Unsafe on MPS
        if self.spec.preprocessing.transform_mode:
            return images.permute(0, 3, 1, 2).contiguous()
        pixels = (images - self.mean) / self.std
        pixels = (pixels.flip(3) if self.spec.preprocessing.bgr else pixels).permute(0, 3, 1, 2)
        return pixels if self.channels_last else pixels.contiguous()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Compute in the network's precision."""
        reduced = self.precision != torch.float32
        # An exported `autocast` is a subgraph, whose inputs OpenVINO mixes up.
        casts = reduced or not torch.compiler.is_exporting()
        with (
            WITHOUT_TF32 if self.device.type == "cuda" and not reduced else nullcontext(),
            torch.autocast(self.device.type, torch.bfloat16, reduced) if casts else nullcontext(),
        ):
            yield

    def outputs(self, features: Tensor, prior_logits: Tensor | None = None) -> Outputs:
        """The head works in float32, whatever the body's precision."""
        features = features.reshape(-1, self.spec.width).float()  # A model may squeeze one image.
        if self.spec.probabilities:
            features = features.clamp_min(1e-30).log()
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
        fast.place(hardware)
        layout = torch.channels_last if fast.channels_last else torch.contiguous_format
        for layer in fast.body.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.to(hardware.dtype, memory_format=layout)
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

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Sums of the features and logits of a fixed image, in float32 on the CPU."""
        plain = light_copy(self).cpu().eval()
        plain.precision = torch.float32
        image, shape = probe_image(), self.spec.preprocessing.transform_shape
        # A user's transform may suit images of only one size.
        images = torch.tensor(
            self.spec.preprocessing(image.resize(shape[:0:-1]) if shape else image)
        )[None]
        outputs = plain(images, torch.zeros(1, len(self.spec.classes)))
        values = torch.cat([outputs.features[0], outputs.logits[0]]).nan_to_num(0, 0, 0)
        return torch.stack([part.sum() for part in values.tensor_split(PROBE_VALUES)])

    def save(self, folder: Path, inputs: str, **origin: Any) -> NetworkManifest:
        """Write the weights, then the manifest, whose fingerprint is `inputs`.

        Then load it again, and refuse it if that gives another network.
        """
        state = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self.state_dict().items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WEIGHTS_FILE).write_bytes(save(state))
        if self.factories:
            origin["probe"] = self.probe().tolist()
        digest = file_digest(folder / WEIGHTS_FILE)
        manifest = NetworkManifest(fingerprint=inputs, spec=self.spec, weights=digest, **origin)
        manifest.write(folder)
        if self.factories or self.spec.library != "factory":
            reloaded = self.load(folder, "", self.factories)
            if (moved := difference(reloaded.probe(), self.probe())) > PROBE_TOLERANCE:
                raise PvitError(
                    f"{self.spec.architecture} cannot be rebuilt from its settings and weights: "
                    f"its outputs move by {moved:.1%}. Give it as a factory/ prior."
                )
        return manifest

    @classmethod
    def load(cls, folder: Path, remedy: str, factories: Factories | None = None) -> Self:
        """Rebuild a saved network offline. `remedy` ends the error for a damaged one."""
        manifest = NetworkManifest.read(folder, remedy)
        manifest.verify(folder, remedy)
        spec, name = with_transform(manifest.spec, factories or {}), manifest.spec.architecture
        needs_code = spec.library == "factory" or spec.preprocessing.transform_mode
        if spec.library == "factory":
            models = candidates(spec, factories or {})
        else:
            with NoRandomInit():
                models = [build(spec)]
        fitting = []
        for model in models:
            with suppress(RuntimeError, AttributeError):
                take_head(model, spec.cut)
                network = cls(spec, model, factories if needs_code else None)
                load_state(network, load_file(folder / WEIGHTS_FILE))
                fitting.append(network)
        if not fitting:
            raise PvitError(f"The weights in {folder} do not fit the model {name}.")
        if not manifest.probe and len(fitting) == 1:
            return fitting[0]
        for network in fitting:
            if difference(network.probe(), torch.tensor(manifest.probe)) <= PROBE_TOLERANCE:
                return network
        if name == MODEL or spec.preprocessing.transform_mode:
            raise PvitError(
                f"The model or the transform that was given is not the one saved in {folder}: it "
                "gives other outputs."
            )
        raise PvitError(
            f"No function {name!r} that was given builds the network saved in {folder}. Pass each "
            f'factory as it was then: `--factory FILE.py:{name}`, or the key "FILE.py:{name}" of '
            "`factories=`."
        )

"""Build the model that a spec names, with no weights, no download and no code of the spec's own."""

import inspect
from types import ModuleType
from typing import Any

import timm
import torchvision
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pvit.errors import PvitError
from pvit.networks.spec import NetworkSpec

# A spec may come from a stranger's bundle, and other arguments can name files or addresses.
SHAPE_ARGUMENTS = {"num_classes", "img_size", "image_size", "aux_logits", "transform_input"}
# torchvision's models with heads that serve only training, and how those heads' keys start.
AUXILIARY_HEADS = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}


class NoRandomInit(TorchFunctionMode):
    """Skips drawing weights that will be overwritten. DINOv2-S builds in 0.01 s, not 0.2 s."""

    _undrawn: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensor = args[0] if args else kwargs.get("tensor")
        # Other tensors are drawn: torch's rejection sampling would never end without them.
        if name.endswith(("uniform_", "normal_")) and isinstance(tensor, nn.Parameter):
            self._undrawn = tensor
            return tensor
        # timm shapes a uniform draw into a truncated normal one with these.
        if name in ("erfinv_", "mul_", "add_", "clamp_") and tensor is self._undrawn:
            return tensor
        self._undrawn = None
        return func(*args, **kwargs)


class TransformersModel(nn.Module):
    """A transformers classifier that takes pixels of any size and gives a plain tensor."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model
        # CLIP and SigLIP keep the image's half of the model apart.
        vision = getattr(model, "vision_model", model)
        adapts = "interpolate_pos_encoding" in inspect.signature(vision.forward).parameters
        resized = adapts and size != getattr(vision.config, "image_size", size)
        self.options = {"interpolate_pos_encoding": True} if resized else {}

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels, **self.options).logits


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise PvitError("This prior needs pvit's `transformers` extra: install it.") from None
    return transformers


def _shape_arguments(spec: NetworkSpec) -> dict[str, Any]:
    if refused := sorted(set(spec.arguments) - SHAPE_ARGUMENTS):
        raise PvitError(f"The network {spec.architecture} has unknown arguments: {refused}.")
    return spec.arguments


def _timm(spec: NetworkSpec) -> nn.Module:
    if not timm.is_model(spec.architecture) or ":" in spec.architecture:
        raise PvitError(f"This release of timm has no model {spec.architecture!r}.")
    return timm.create_model(spec.architecture, **_shape_arguments(spec))


def torchvision_model(architecture: str, **arguments: Any) -> nn.Module:
    if architecture in AUXILIARY_HEADS:
        arguments["init_weights"] = False  # These two warn unless they are told.
    return torchvision.models.get_model(architecture, **arguments)


def _torchvision(spec: NetworkSpec) -> nn.Module:
    if spec.architecture not in torchvision.models.list_models(torchvision.models):
        raise PvitError(f"torchvision has no classifier {spec.architecture!r}.")
    return torchvision_model(spec.architecture, **_shape_arguments(spec))


def _transformers(spec: NetworkSpec) -> nn.Module:
    transformers = import_transformers()
    # Such keys can name kernels or backbones for transformers to download.
    barred = ("implementation", "auto_map", "backbone", "pretrained", "model_args", "kernel_config")
    settings = {
        key: value
        for key, value in spec.arguments.items()
        if key == "pretrained_window_sizes"  # Swin V2's, which scales its position bias
        or not (any(word in key for word in barred) or key == "model_type")
    }
    if spec.architecture == "timm_wrapper":
        raise PvitError("Name this model as timm/NAME, not through transformers.")
    config = transformers.AutoConfig.for_model(spec.architecture, **settings)
    classifier = transformers.AutoModelForImageClassification
    model = classifier.from_config(config, trust_remote_code=False).float()
    return TransformersModel(model, spec.preprocessing.size)


def _scratch(spec: NetworkSpec) -> nn.Module:
    size = spec.arguments
    return VisionTransformer(
        img_size=spec.preprocessing.size,
        patch_size=size["patch_size"],
        embed_dim=size["width"],
        depth=size["depth"],
        num_heads=size["heads"],
        mlp_ratio=size["mlp_width"] / size["width"],
        num_classes=0,
    )


BUILDERS = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
    "scratch": _scratch,
}


def build(spec: NetworkSpec) -> nn.Module:
    """For any library but `factory`, whose models only the caller's functions build."""
    return BUILDERS[spec.library](spec)

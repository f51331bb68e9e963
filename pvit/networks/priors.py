"""Load a prior from its source, with its own preprocessing, head and class order."""

import difflib
import pickle
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from PIL import Image
from safetensors import SafetensorError
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint
from pvit.networks.architectures import NoRandomInit, TransformersModel, import_transformers
from pvit.networks.heads import find_head, take_head
from pvit.networks.network import Network
from pvit.networks.spec import NetworkSpec
from pvit.preprocessing import Preprocessing

State = dict[str, Tensor]

DINOV2_SIZE = 224  # Its own 518 px costs six times as much.
IMAGENET_STYLE = {
    "size": 224,
    "crop": 0.875,
    "interpolation": "bilinear",
    "mean": timm.data.IMAGENET_DEFAULT_MEAN,
    "std": timm.data.IMAGENET_DEFAULT_STD,
}


@dataclass
class Loaded:
    """A library's model, and what the library knows of it."""

    model: nn.Module
    architecture: str
    style: dict[str, Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    has_head: bool = True
    head_is_trained: bool = True


def _wordnet_ids(subset: str = "imagenet-1k") -> list[str]:
    return list(ImageNetInfo(subset).label_names())


def _unknown_name(library: str, name: str, known: list[str]) -> PvitError:
    nearest = difflib.get_close_matches(name, known, 1, cutoff=0)[0]
    return PvitError(f"{library} has no model {name!r}; did you mean {nearest!r}?")


def _count_classes(make: Callable[[int], nn.Module], state: State) -> int:
    """The size of the head in `state`: see which tensor follows the number of classes."""
    marker = 7919
    with NoRandomInit():
        probe = make(marker).state_dict()
    keys = [key for key, value in probe.items() if value.shape[:1] == (marker,) and key in state]
    return len(state[keys[-1]]) if keys else 0


def _timm(name: str, state: State | None, size: int | None) -> Loaded:
    known = timm.models.list_pretrained()
    if not timm.is_model(name) or ("." in name and name not in known):
        raise _unknown_name("timm", name, known)
    settings = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    size = size or (DINOV2_SIZE if "dinov2" in name else settings.input_size[-1])
    arguments: dict[str, Any] = {"img_size": size} if settings.fixed_input_size else {}
    overlay = {}
    if state is not None:
        count = _count_classes(lambda n: timm.create_model(name, num_classes=n), state)
        overlay = {"state_dict": state, "num_classes": count, "custom_load": False}
        arguments["num_classes"] = count
    with NoRandomInit():
        model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **arguments)
    model.pretrained_cfg.pop("state_dict", None)  # It would stay in memory, and be copied.
    subset = infer_imagenet_subset(model)
    # Published weights with no names for their outputs match none of the user's classes.
    unnamed = [f"{name} output {number}" for number in range(model.num_classes)]
    stock = settings.label_names or (_wordnet_ids(subset) if subset else unnamed)
    style = {
        "size": size,
        "crop": settings.crop_pct,
        "squash": settings.crop_mode == "squash",
        "interpolation": settings.interpolation,
        "mean": settings.mean,
        "std": settings.std,
    }
    arguments["num_classes"] = model.num_classes
    classes = stock if state is None else None
    return Loaded(model, name, style, arguments, classes, has_head=model.num_classes > 0)


def _torchvision(name: str, state: State | None, size: int | None) -> Loaded:
    models = torchvision.models
    architecture, _, tag = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise _unknown_name("torchvision", architecture, known)
    published = models.get_model_weights(architecture).__members__
    if (tag := tag or "DEFAULT") not in published:
        raise PvitError(f"The weights of torchvision's {architecture} are {list(published)}.")
    transform = published[tag].transforms()
    own_size = transform.crop_size[0]
    style = {
        "size": size or own_size,
        "crop": own_size / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    arguments: dict[str, Any] = {}
    classes = None
    if state is None:
        stock = models.get_model(architecture, weights=published[tag])
        state, classes = stock.state_dict(), _wordnet_ids()
        if hasattr(stock, "transform_input"):
            arguments = {"transform_input": stock.transform_input, "aux_logits": stock.aux_logits}
    count = _count_classes(lambda n: models.get_model(architecture, num_classes=n), state)
    arguments["num_classes"] = count
    if architecture.startswith("vit_"):
        arguments["image_size"] = style["size"]
        patch = state["conv_proj.weight"].shape[-1]
        state = models.vision_transformer.interpolate_embeddings(style["size"], patch, state)
    model = models.get_model(architecture, **arguments)
    model.load_state_dict(state)
    return Loaded(model, architecture, style, arguments, classes)


def _transformers(name: str, state: State | None, size: int | None) -> Loaded:
    transformers = import_transformers()
    if state is not None:
        raise PvitError("Give your own transformers model as transformers/FOLDER, not as weights.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    target = dict(processor.size)
    shorter = target.get("shortest_edge")
    own_size = resize = shorter or target["height"]
    crop, squash = 1.0, not shorter
    if getattr(processor, "do_center_crop", False):
        own_size = dict(processor.crop_size)["height"]
        crop = min(1.0, own_size / resize)
    elif getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which ResNets share
        crop, squash = (processor.crop_pct, False) if own_size < 384 else (1.0, True)
    style = {
        "size": size or own_size,
        "crop": crop,
        "squash": squash,
        "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
        "mean": processor.image_mean if processor.do_normalize else (0, 0, 0),
        "std": processor.image_std if processor.do_normalize else (1, 1, 1),
    }
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    is_imagenet = len(labels) == 1000 and labels[0].startswith("tench") and "toilet" in labels[-1]
    arguments = {
        key: value
        for key, value in model.config.to_diff_dict().items()
        if key not in ("id2label", "label2id", "transformers_version")
    }
    return Loaded(
        TransformersModel(model, size or own_size),
        model.config.model_type,
        style,
        arguments | {"num_labels": len(labels)},
        _wordnet_ids() if is_imagenet else None if labels[0] == "LABEL_0" else labels,
        head_is_trained=not any("classifier" in key for key in report["missing_keys"]),
    )


def import_factory(name: str) -> tuple[str, Callable[[], nn.Module]]:
    """The function that FILE.py:FUNCTION or MODULE:FUNCTION names, and its own name."""
    where, _, function = name.rpartition(":")
    try:
        if not where.endswith(".py"):
            return function, pkgutil.resolve_name(name)
        sys.path.append(str(Path(where).parent))
        return function, runpy.run_path(where)[function]
    except (ImportError, AttributeError, KeyError, ValueError, OSError, SyntaxError) as error:
        raise PvitError(f"The factory {name} cannot be imported: {error!r}") from None


def _factory(name: str, state: State | None, size: int | None) -> Loaded:
    function, factory = import_factory(name)
    model = factory()
    if not isinstance(model, nn.Module):
        raise PvitError(f"The factory {name} must return a torch.nn.Module.")
    if state is not None:
        model.load_state_dict(state)
    classes = [str(label) for label in getattr(model, "classes", [])] or None
    style = IMAGENET_STYLE | {"size": size or IMAGENET_STYLE["size"]}
    return Loaded(model.float(), function, style, {"code": _code_digest(factory, model)}, classes)


def _code_digest(factory: Callable[[], nn.Module], model: nn.Module) -> str:
    """Of the user's source files behind a model: the same weights may compute something else."""
    own = [type(part) for part in model.modules() if not type(part).__module__.startswith("torch")]
    functions = [factory, *(kind.forward for kind in own)]
    files = {Path(each.__code__.co_filename) for each in functions if hasattr(each, "__code__")}
    return fingerprint(sorted(file_digest(file) for file in files if file.is_file()))


LOADERS = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
    "factory": _factory,
}


def _read_state(path: Path, library: str) -> State:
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
    # DataParallel, torch.compile and Lightning; a factory's model may have a `model` of its own.
    for prefix in ("module.", "_orig_mod.", *["model."] * (library != "factory")):
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


@torch.no_grad()
def load_prior(
    model: str, weights: Path | None = None, size: int | None = None, **style: Any
) -> Network:
    """Load LIBRARY/NAME. `style` may override `crop`, `mean` and `std`.

    The network has no classes if the model has no trained head, and classes that are empty
    strings if their names are not known.
    """
    library, _, name = model.partition("/")
    if library not in LOADERS:
        raise PvitError(f"The prior {model!r} must start with one of {[f'{k}/' for k in LOADERS]}.")
    state = _read_state(weights, library) if weights else None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            loaded = LOADERS[library](name, state, size)
            style = loaded.style | {key: value for key, value in style.items() if value is not None}
            resize = int(style["size"] / min(1.0, style.pop("crop")) + 1e-6)
            preprocessing = Preprocessing(resize=resize, **style)
            pixels = torch.randn(1, 3, preprocessing.size, preprocessing.size)
            loaded.model.eval()
            cut = find_head(loaded.model, pixels) if loaded.has_head else []
            head = take_head(loaded.model, cut)
            width = head.weight.shape[1] if head else loaded.model(pixels).numel()
        except PvitError:
            raise
        except Exception as error:  # A hub, a library or the user's code: any of them may fail.
            cause = " ".join(str(error).split())[:300]
            action = f"loaded with {weights}" if weights else "downloaded or built"
            raise PvitError(
                f"The prior {model} cannot be {action}. {type(error).__name__}: {cause}"
            ) from error
    spec = NetworkSpec(
        library=library,
        architecture=loaded.architecture,
        arguments=loaded.arguments,
        cut=cut,
        preprocessing=preprocessing,
        width=width,
    )
    network = Network(spec, loaded.model)
    if head and loaded.head_is_trained:
        network.set_head(head, loaded.classes or [""] * len(head.weight))
    return network

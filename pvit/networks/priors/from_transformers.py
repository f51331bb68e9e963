"""A transformers classifier, from the hub or a folder."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from pvit.errors import PvitError
from pvit.networks.architectures import TransformersModel, import_transformers
from pvit.networks.priors.loaded import Loaded, wordnet_ids
from pvit.networks.source import Source
from pvit.networks.state import State


def load(source: Source, state: State | None, size: int | None) -> Loaded:
    transformers = import_transformers()
    if state is not None:
        raise PvitError("Give your own transformers model as transformers/FOLDER, not as weights.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        source.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    processor = transformers.AutoImageProcessor.from_pretrained(
        source.name, trust_remote_code=False
    )
    style = _geometry(processor) | _colours(processor)
    size = size or style["size"]
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    is_imagenet = len(labels) == 1000 and labels[0].startswith("tench") and "toilet" in labels[-1]
    arguments = {
        key: value
        for key, value in model.config.to_diff_dict().items()
        if key not in ("id2label", "label2id", "transformers_version")
    }
    return Loaded(
        TransformersModel(model, size),
        model.config.model_type,
        size,
        style,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        arguments | {"num_labels": len(labels)},
        wordnet_ids() if is_imagenet else None if labels[0] == "LABEL_0" else labels,
        head_is_trained=not any("classifier" in key for key in report["missing_keys"]),
    )


def _geometry(processor: Any) -> dict[str, Any]:
    target, kind = dict(processor.size), type(processor).__name__
    shorter = target.get("shortest_edge")
    size = resize = shorter or target["height"]
    crop, squash = 1.0, not shorter
    share = getattr(processor, "crop_pct", None)
    if getattr(processor, "do_center_crop", False):
        if kind.startswith("Levit") and shorter:
            resize = int(256 / 224 * shorter)
        elif kind.startswith("PoolFormer") and share:
            resize, squash = int(resize / share), False
        size = dict(processor.crop_size)["height"]
        crop = min(1.0, size / resize)
    elif share:  # ConvNeXt's rule, which ResNets share
        crop, squash = (share, False) if size < 384 else (1.0, True)
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    return {"size": size, "crop": crop, "squash": squash, "interpolation": interpolation}


def _colours(processor: Any) -> dict[str, Any]:
    """The processor's steps as one `(pixels / 255 − mean) / std`."""
    mean, std = np.zeros(3), np.ones(3)
    if processor.do_normalize:
        mean, std = mean + processor.image_mean, std * processor.image_std
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    if getattr(processor, "rescale_offset", False):
        mean = mean + 1
    if getattr(processor, "include_top", False):  # EfficientNet divides a second time.
        std = std * processor.image_std
    bgr = bool(getattr(processor, "do_flip_channel_order", False))
    return {"mean": (mean / scale).tolist(), "std": (std / scale).tolist(), "bgr": bgr}

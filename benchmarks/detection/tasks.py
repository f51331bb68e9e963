"""The five tasks, and a workspace with the priors' stores for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.arguments import settle
from pvit.files import write_text
from stages import pack, params, priors
from stages.config import Config

FAR_SMALL = ("far32/textures", "far32/places")
FAR_LARGE = ("imagenet/textures", "imagenet/flowers")


class Task(NamedTuple):
    near: str
    far: tuple[str, ...]
    size: int
    in_imagenet: bool
    """Whether ImageNet-21k has labels for its unknown classes. Its priors are then left out."""


TASKS = {
    "cifar10": Task("cifar100/test", FAR_SMALL, 112, True),
    "cifar100": Task("cifar10/test", FAR_SMALL, 112, True),
    "dogs": Task("dogs/other-breeds", FAR_LARGE, 224, True),
    "blood": Task("blood/unknown", FAR_LARGE, 112, False),
    "grocery": Task("grocery/unknown", FAR_LARGE, 112, True),
}


def prepare(name: str, data: Path, work: Path, overrides: Sequence[str]) -> Config:
    """The default recipe, run as far as `precompute-priors`."""
    task, data, root = TASKS[name], data.absolute(), work.absolute() / name
    ood = [f"near={data / task.near}", *(f"{Path(far).name}={data / far}" for far in task.far)]
    settings = [f"image_size={task.size}", "data.near=[near]", *overrides]
    known = (str(data / name / split) for split in ("train", "test"))
    config, _ = settle(root, next(known), next(known), ood, overrides=settings)
    if task.in_imagenet:
        allowed = {key: prior for key, prior in config.priors.items() if "in21k" not in prior.model}
        config = config.model_copy(update={"priors": allowed})
    root.mkdir(parents=True, exist_ok=True)
    write_text(root / params.PARAMS_FILE, params.render(config))
    pack.run(config)
    priors.run(config)
    return config

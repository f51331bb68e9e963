"""python -m benchmarks.framing DATA: compare cropping, squashing and padding.

DATA holds TASK/train/CLASS/FILE. Only training images are read: a third of the classes is held out
as unknown. Every way of framing gets the same images, windows and class splits.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image

from benchmarks.harness import run_command
from pipeline.tables import print_table
from pvit.combination import Combination
from pvit.detectors import create
from pvit.fitting.heads import Sample, fit_head
from pvit.hardware import Hardware
from pvit.images import decode
from pvit.metrics import auroc
from pvit.networks.network import Network
from pvit.networks.priors import load_prior
from pvit.networks.source import DEFAULT_PRIOR
from pvit.outputs import Outputs
from pvit.preprocessing import Frame
from pvit.terms import Term

FRAMES: tuple[Frame, ...] = ("crop", "squash", "pad")
# Each image is cut to one of these ratios of width to height, drawn at random.
WINDOWS = {"16:9": [16 / 9], "mixed": [16 / 9, 4 / 3, 1, 3 / 4, 9 / 16]}


def is_oblong(size: tuple[int, int]) -> bool:
    return max(size) > 1.1 * min(size)


def read_task(folder: Path, count: int) -> tuple[list[Image.Image], np.ndarray]:
    """About `count` images, as many of each class, with those that are not square first."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    images, labels = [], []
    for label, path in enumerate(classes):
        own = [decode(file) for file in sorted(path.iterdir())]
        own = sorted(own, key=lambda image: not is_oblong(image.size))[: count // len(classes)]
        images += own
        labels += [label] * len(own)
    return images, np.array(labels)


def window(image: Image.Image, ratio: float) -> Image.Image:
    """The largest central window of this ratio."""
    width = min(image.width, round(image.height * ratio))
    height = min(image.height, round(image.width / ratio))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


@torch.inference_mode()
def features_of(network: Network, images: Sequence[Image.Image], frame: Frame) -> np.ndarray:
    preprocessing = network.spec.preprocessing.framed(frame)
    pixels = torch.from_numpy(np.stack([preprocessing(image) for image in images]))
    return torch.cat([network(batch).features for batch in pixels.split(32)]).cpu().numpy()


def held_out_auroc(features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """Of a sum of three detectors, with the classes and rows split by `seed`."""
    random, count = np.random.default_rng(seed), labels.max() + 1
    known = np.sort(random.permutation(count)[round(count / 3) :])
    rows = [random.permutation(np.flatnonzero(labels == label)) for label in known]
    thirds = [np.split(each, [int(0.55 * len(each)), int(0.7 * len(each))]) for each in rows]
    sample = Sample(features, np.searchsorted(known, labels))
    train, val, test = (sample.take(np.concatenate(part)) for part in zip(*thirds, strict=True))
    head = fit_head(train, val, len(known))

    def outputs(values: np.ndarray, truth: np.ndarray | None = None) -> Outputs:
        tensor = torch.from_numpy(values)
        return Outputs(head(tensor), tensor, labels=None if truth is None else torch.tensor(truth))

    detectors = [create(name).fit(outputs(*train), head) for name in ("fdbd", "rmds-shrunk", "knn")]
    terms = [
        Term(network="", detector=each.name).standardised(each.score(outputs(val.features)))
        for each in detectors
    ]

    def scores(values: np.ndarray) -> torch.Tensor:
        return Combination(terms, detectors).score({"": outputs(values)})

    return auroc(scores(test.features), scores(features[~np.isin(labels, known)]))


def cells(figures: np.ndarray) -> list[str]:
    """From AUROCs (frames, splits): their means, and squash − pad with its standard error."""
    lead = figures[FRAMES.index("squash")] - figures[FRAMES.index("pad")]
    error = lead.std(ddof=1) / np.sqrt(len(lead))
    return [*(f"{mean:.1f}" for mean in figures.mean(axis=1)), f"{lead.mean():+.1f} ± {error:.1f}"]


def main(
    data: Path,
    tasks: Annotated[list[str] | None, typer.Argument(help="Default: four of the suite.")] = None,
    images: Annotated[int, typer.Option(help="Images of each task.")] = 400,
    splits: Annotated[int, typer.Option(min=2, help="Class splits of each task.")] = 10,
    size: int = 112,
) -> None:
    """Print the held-out AUROC of frozen DINOv2-S for each task, window and frame."""
    hardware = Hardware.choose()
    network = load_prior(DEFAULT_PRIOR, size=size).for_inference(hardware)
    results: dict[str, dict[str, np.ndarray]] = {}
    for task in tasks or ["cifar10", "dogs", "blood", "grocery"]:
        originals, labels = read_task(data / task / "train", images)
        random = np.random.default_rng(0)
        shapes = {
            name: [window(image, random.choice(ratios)) for image in originals]
            for name, ratios in WINDOWS.items()
        }
        if oblong := sum(is_oblong(image.size) for image in originals):
            shapes[f"uncut, {oblong} of {len(originals)} not square"] = originals
        for name, shown in shapes.items():
            features = (features_of(network, shown, frame) for frame in FRAMES)
            results.setdefault(name, {})[task] = np.array(
                [
                    [held_out_auroc(each, labels, seed) for seed in range(splits)]
                    for each in features
                ]
            )
    groups = []
    for name, by_task in results.items():
        mean = {"mean": np.mean(list(by_task.values()), axis=0)} if len(by_task) > 1 else {}
        groups.append([(name, task, *cells(each)) for task, each in (by_task | mean).items()])
    print(f"AUROC in percent, over {splits} class splits, on {hardware}")
    print_table(["images", "task", *FRAMES, "squash − pad"], groups, left=2)


if __name__ == "__main__":
    run_command(main)

"""python -m benchmarks.one_class DATA: detection with each class in turn as the only known one.

DATA holds TASK/train/CLASS/FILE and TASK/test/CLASS/FILE. The other classes are the unknown images.
The `train` rows, on which the sum was chosen, score training images that were kept out of the fit.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.framing import features_of
from benchmarks.harness import run_command
from pipeline.tables import print_table
from pvit.detectors import create
from pvit.fitting.auto import ONE_CLASS_SUM, choose
from pvit.fitting.fitter import Fitter
from pvit.fitting.heads import Sample, fit_head
from pvit.fitting.rows import NetworkRows, Rows, SplitRows
from pvit.hardware import Hardware
from pvit.images import decode
from pvit.metrics import auroc
from pvit.names import KNOWN
from pvit.networks.network import Network
from pvit.networks.priors import load_prior
from pvit.networks.source import DEFAULT_PRIOR
from pvit.outputs import Outputs
from pvit.preprocessing import WHOLE_FRAME
from pvit.progress import progress

NEIGHBOURS = (1, 5, 50)
# Where a class's training images are cut into `train`, `val` and those that are kept out.
CUTS = (0.7, 0.8)


def class_features(network: Network, folder: Path, count: int) -> list[np.ndarray]:
    """For each class, the features of a seeded sample of its images."""
    random, features = np.random.default_rng(0), []
    for path in progress(str(folder), sorted(folder.glob("*/")), unit="classes"):
        files = sorted(path.iterdir())
        images = [decode(files[n]) for n in random.permutation(len(files))[:count]]
        features.append(features_of(network, images, WHOLE_FRAME))
    return features


def figures(
    network: Network, train: np.ndarray, val: np.ndarray, scored: list[np.ndarray], known: int
) -> Iterator[float]:
    """The AUROC of `auto`, of each of its terms, and of each k. All are fitted on `train`."""
    sample = Sample(train, np.zeros(len(train), int))
    head = fit_head(sample, sample, 1)

    def outputs(features: np.ndarray) -> Outputs:
        rows = torch.from_numpy(features)
        return Outputs(head(rows), rows, labels=torch.zeros(len(rows), dtype=torch.long))

    parts = {"train": train, "val": val}
    splits = {n: SplitRows(np.zeros(len(x), int), np.arange(len(x))) for n, x in parts.items()}
    spec = network.spec.model_copy(update={"classes": [KNOWN]})
    prior = NetworkRows(spec, head, {name: [outputs(each)] for name, each in parts.items()})
    fitter = Fitter(Rows([KNOWN], splits, {"prior": prior}, "prior"))
    auto = fitter.combination(choose(fitter).terms)
    sides = outputs(scored[known]), outputs(np.concatenate(scored[:known] + scored[known + 1 :]))
    yield auroc(*(auto.score({"prior": side}) for side in sides))
    neighbours = [create("knn", k=k).fit(outputs(train), head) for k in NEIGHBOURS]
    for detector in (*auto.detectors, *neighbours):
        yield auroc(*map(detector.score, sides))


def main(
    data: Path,
    tasks: Annotated[list[str] | None, typer.Argument(help="Default: cifar10 blood.")] = None,
    images: Annotated[int, typer.Option(help="Training images of a class.")] = 300,
    test_images: Annotated[int, typer.Option(help="Test images of a class.")] = 150,
    size: int = 112,
) -> None:
    """Print the mean AUROC over the classes on frozen DINOv2-S, beside nearest neighbours."""
    hardware, groups = Hardware.choose(), []
    network = load_prior(DEFAULT_PRIOR, size=size).for_inference(hardware)
    for task in tasks or ["cifar10", "blood"]:
        training = class_features(network, data / task / "train", images)
        cut = [np.split(each, [round(share * len(each)) for share in CUTS]) for each in training]
        scored = {
            "train": [rest for *_, rest in cut],
            "test": class_features(network, data / task / "test", test_images),
        }
        rows = []
        for split, classes in scored.items():
            table = [
                list(figures(network, train, val, classes, known))
                for known, (train, val, _) in enumerate(cut)
            ]
            rows.append([task, split, *(f"{mean:.2f}" for mean in np.mean(table, axis=0))])
        groups.append(rows)
    print(f"Mean AUROC in percent, on {hardware}")
    header = ["task", "split", "auto", *ONE_CLASS_SUM, *(f"knn, k = {k}" for k in NEIGHBOURS)]
    print_table(header, groups, left=2)


if __name__ == "__main__":
    run_command(main)

"""Peak memory in MB: each command at ten times the images, and `score` at ImageNet's size."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import torch

from benchmarks.harness import PIPELINE, Comparison, Options, write_photos, write_weights
from pipeline.arguments import settle
from pipeline.init import create
from pvit.fitting.rows import SplitRows
from pvit.networks.network import Network
from pvit.networks.spec import NetworkSpec
from pvit.outputs import Head
from pvit.preprocessing import Preprocessing
from stages import params, score
from stages.common.catalog import Catalog
from stores.outputs import Chunk, write_store
from stores.shards import Split

WIDTH, CLASSES, CHUNK = 768, 1000, 1024
ROWS = {"train": 1_280_000, "val": 5000, "calibration": 5000, "test": 5000, "ood-far": 5000}

# A small process starts the command, since a child's peak counts its parent's memory at the fork.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak(folder: Path, *command: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    words = [sys.executable, "-c", MEASURE, *command]
    done = subprocess.run(words, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE)
    return int(done.stdout) / (1e6 if sys.platform == "darwin" else 1e3)


def run(options: Options) -> Iterator[Comparison]:
    """The network is tiny, and an image's file or its pixels take some 40 kB, so a leak shows."""
    weights = write_weights(options.folder, "test_vit", num_classes=0, img_size=32)
    counts, peaks = [options.count(2000), 10 * options.count(2000)], []
    for count in counts:
        photos, root = (
            write_photos(options.folder / f"{count}", count, (500, 375)),
            options.folder / f"w{count}",
        )
        settings = ["image_size=112", "train.epochs=1", "train.batch_size=64", "score.detectors=[]"]
        create(*settle(root, str(photos), priors=[f"test_vit@{weights}"], overrides=settings))
        figures = {
            name: peak(root, PIPELINE, name) for name in ("pack", "precompute-priors", "train")
        }
        for name in ("score", "bundle"):
            peak(root, PIPELINE, name)
        bundle = str(options.folder / f"w{counts[0]}/artifacts/bundle")
        figures["detect"] = peak(root, PIPELINE, "detect", bundle, str(photos), "--output", "v.csv")
        peaks.append(figures)
    for name in peaks[0]:
        yield f"{name}: {counts[0]:,} images, then {counts[1]:,}", peaks[0][name], peaks[1][name]
    large = peak(options.folder, sys.executable, "-m", "benchmarks.memory", str(options.scale))
    yield f"score: a limit of 4 GB, and {options.count(ROWS['train']):,} rows", 4000, large


def score_generated_stores(scale: float) -> None:
    """Stores with no images behind them, so the shards' manifests are stood in for."""
    classes = [f"{number:04}" for number in range(CLASSES)]
    sizes = ROWS | {"train": max(2 * CLASSES, round(scale * ROWS["train"]))}
    splits = {name: Split(name, classes, [], rows, CHUNK, name) for name, rows in sizes.items()}
    data = {"id": {"train": "train"}, "ood": {"far": "far"}}
    config = params.validate({"data": data, "effort": "low", "train": {"epochs": 0}}, Path())
    centres = torch.randn(CLASSES, WIDTH, generator=torch.manual_seed(0))
    head = Head(centres / 40, torch.zeros(CLASSES))
    style = Preprocessing(size=1, resize=1, interpolation="box", mean=(0, 0, 0), std=(1, 1, 1))
    spec = NetworkSpec(library="factory", architecture="none", preprocessing=style, width=WIDTH)
    network = Network(spec, torch.nn.Identity())
    network.set_head(head, classes)

    def chunks(name: str) -> Iterator[Chunk]:
        for rows in torch.arange(sizes[name]).split(CHUNK):
            known = centres[rows % CLASSES] * (name != "ood-far")
            features = (known + 3 * torch.randn(len(rows), WIDTH)).relu_()
            arrays = {"logits": head(features), "features": features, "labels": rows % CLASSES}
            paths = np.array([f"{row}.jpg" for row in rows.tolist()], dtype=object)
            yield {key: values.numpy() for key, values in arrays.items()} | {"paths": paths}

    def split_rows(_: Catalog, name: str) -> SplitRows:
        return SplitRows(np.arange(sizes[name]) % CLASSES, np.arange(sizes[name]))

    with (
        patch("stages.common.catalog.open_splits", return_value=splits),
        patch("stages.common.rows._split_rows", split_rows),
        patch("stages.common.scores.training_manifest", return_value=Mock(groups_digest="")),
    ):
        catalog, prior = Catalog(config), config.required_priors[0]
        network.save(catalog.network_folder(prior), catalog.inputs(prior))
        for name, rows in sizes.items():
            origin = {
                "split": name,
                "classes": classes,
                "body": "",
                "keys": [""] * -(-rows // CHUNK),
            }
            folder, inputs = catalog.store_folder(prior, name), catalog.store_inputs(prior, name)
            write_store(folder, chunks(name), rows, CHUNK, fingerprint=inputs, **origin)
        score.run(config)


if __name__ == "__main__":
    score_generated_stores(float(sys.argv[1]))

"""Write tests/fixtures/vN for the current format version: `python tests/write_fixtures.py`.

Run it until that version is released, and never after. The images are scikit-learn's digits, by
Alpaydin and Kaynak.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

import pvit
from pvit.files import replacing
from pvit.manifest import Manifest
from stages import bundle, pack, params, priors, score, train
from stages.common.catalog import Catalog
from stores.checkpoints import save_checkpoint

SETTINGS = [
    "image_size=16",
    "data={id: {train: train.csv, test: test.csv}, find_copies: false}",
    "priors.tiny={model: timm/test_vit, weights: prior.safetensors, frame: pad}",
    "train={trunk: scratch, epochs: 1, learning_rate: 0.003}",
    "train.scratch={width: 8, depth: 1, heads: 2, mlp_width: 8, patch_size: 8}",
    "score={detectors: [], bootstrap: 10}",
    "bundle.false_alarm_rate=0.2",
    "runtime={device: cpu, precision: float32}",
]


def write_prior(path, size):
    """Random weights with few distinct values, so that they compress well."""
    torch.manual_seed(0)
    state = timm.create_model("test_vit", num_classes=0, img_size=size).state_dict()
    for name, tensor in state.items():
        tensor.copy_(1 if name.endswith(".gamma") else (tensor * 32).round() / 32 + 0)
    save_file(state, path)


def write_lists(root):
    """Images that are not square, in groups of two. The class 2 is rare."""
    digits = load_digits()
    lines = {"train": [], "test": []}
    for digit, count in enumerate((30, 30, 6)):
        for number, row in enumerate(np.flatnonzero(digits.target == digit)[: count + 2]):
            pixels = (digits.images[row, :, 1:7] * 255 / 16).astype(np.uint8)
            Image.fromarray(pixels).save(root / f"{row}.png")
            group = f"{digit}-{number // 2}" if number < 4 else ""
            lines["test" if number < 2 else "train"].append(f"{row}.png,{digit},{group}\n")
    for name, rows in lines.items():
        (root / f"{name}.csv").write_text("path,label,group\n" + "".join(rows))


def write_checkpoint(folder, network):
    """The network's own weights, with the moments of a step that changes nothing."""
    optimiser = torch.optim.AdamW(network.requires_grad_().parameters(), lr=0)
    sum(parameter.sum() for parameter in network.parameters()).backward()
    optimiser.step()
    save_checkpoint(folder, "inputs", 10, {"train": [], "val": []}, network, optimiser)


def write_fixture(folder, root):
    write_lists(root)
    write_prior(root / "prior.safetensors", 16)
    config = params.validate(params.parse_overrides(SETTINGS), root)
    for stage in (pack, priors, train, score, bundle):
        stage.run(config)
    catalog = Catalog(config)
    shutil.copytree(config.workspace.shards("test"), folder / "shards")
    shutil.copytree(catalog.store_folder("pvit", "test"), folder / "test.zarr")
    shutil.copytree(config.workspace.bundle, folder / "bundle")
    shutil.copytree(catalog.network_folder("pvit"), folder / "trained")
    write_checkpoint(folder / "checkpoint", catalog.network("pvit"))
    shutil.copytree(config.workspace.shards("train"), folder / "grouped-shards")
    images = [item.data for item in catalog.split("test").items()]
    training = [item.data for item in catalog.split("train").items()]
    loaded = pvit.load(folder / "bundle", "cpu", "float32")
    results = loaded.detect(images)
    expected = {
        "scores": [round(result.score, 4) for result in results],
        "classes": [result.class_name for result in results],
        "confidences": [round(result.confidence, 4) for result in results],
        "train_scores": [round(result.score, 4) for result in loaded.detect(training)],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(__file__).parent / "fixtures" / f"v{Manifest.VERSION}"
    with tempfile.TemporaryDirectory() as scratch, replacing(target) as new:
        write_fixture(new, Path(scratch))

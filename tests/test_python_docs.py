"""The README's first example and those of docs/python.md run as they are written."""

import shutil
import sys

import numpy as np
import pytest
from conftest import shell
from test_docs import CHECKOUT, blocks
from test_fit_model import PLAIN, trained
from torch import nn


@pytest.mark.examples
def test_the_readmes_first_example_runs_from_the_built_wheel(images, tmp_path):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip"]
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", ".", CHECKOUT, cwd=tmp_path)
    shell(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    for name in ("d0", "d1"):
        (folder := tmp_path / "images/train" / name).mkdir(parents=True)
        for path in sorted((images / "train" / name).iterdir())[:30]:
            shutil.copy(path, folder)
    shutil.copy(images / "noise/0.png", tmp_path / "photo.jpg")
    example = blocks("README.md", "python")[0]
    assert len(example.strip().splitlines()) <= 5
    script = f"{example}print(pvit.__file__)"
    done = shell(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(site))
    result, module = done.stdout.splitlines()
    assert result.startswith("unknown d")
    assert module.startswith(str(site))


def test_the_examples_for_a_model_and_for_embeddings(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(images / "train", "images/train")
    shutil.copytree(images / "test", "images/val")
    rows, labels = np.random.default_rng(0).normal(size=(300, 16)), np.arange(300) % 3
    rows += 5 * np.eye(16)[labels]
    names = {
        "model": trained(nn.Sequential(nn.Flatten(), nn.Linear(192, 6)), PLAIN, images),
        "transform": PLAIN,
        "names": [f"d{digit}" for digit in range(6)],
        "train_embeddings": rows[:250],
        "train_labels": labels[:250],
        "new_embeddings": np.concatenate([rows[250:], 20 * np.eye(16)[8:]]),
    }
    exec("import pvit\n" + "".join(blocks("docs/python.md", "python")[1:]), names)
    assert names["bundle"].classes == names["names"]
    assert names["is_known"][:50].mean() > 0.8
    assert not names["is_known"][50:].any()

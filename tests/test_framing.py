"""Networks that we fit or train see the whole frame. A user's classifier keeps its own way."""

import csv

import numpy as np
import pytest
import timm
import torch
from bundles import paths_of
from conftest import changed, run_stages
from PIL import Image

from benchmarks import framing
from pvit.hardware import Hardware
from stages.common.catalog import Catalog
from stages.train.start import Start


def test_the_edges_of_a_wide_frame_change_the_score(bundled, loaded, tmp_path, cli):
    frame = Image.open(paths_of(bundled, "test")[0]).convert("RGB").resize((640, 360))
    frame.save(tmp_path / "plain.png")
    for left in (0, 515):
        frame.paste("red", (left, 0, left + 125, 360))
    frame.save(tmp_path / "red.png")
    plain, red = loaded.detect([tmp_path / "plain.png", tmp_path / "red.png"])
    assert red.score < plain.score
    assert red.verdict == "unknown"
    cli(tmp_path, "detect", bundled.workspace.bundle, "red.png", "--output", "verdicts.csv")
    (row,) = csv.DictReader((tmp_path / "verdicts.csv").read_text().splitlines())
    assert row["verdict"] == "unknown"


def geometry(spec):
    style = spec.preprocessing
    return "pad" if style.pad else "squash" if style.squash else "crop", style.resize


def start_of(config):
    return Start(Catalog(config), "pvit", Hardware.choose("cpu")).trunk


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("frame=auto", ("squash", 32)),
        ("frame=own", ("crop", 33)),
        ("frame=pad", ("pad", 32)),
        ("crop=0.5", ("crop", 64)),
    ],
)
def test_a_fitted_prior_and_pvit_follow_the_frame(setting, expected, new_workspace, tmp_path):
    config = new_workspace(tmp_path, f"priors.tiny.{setting}", ood=[])
    run_stages(config, "priors")
    assert geometry(Catalog(config).manifest("tiny").spec) == expected
    assert geometry(start_of(config).spec) == expected
    assert geometry(start_of(changed(config, "train.trunk=scratch")).spec) == (expected[0], 32)


def test_a_classifier_keeps_its_crop_and_pvit_beside_it_does_not(scored, new_workspace, tmp_path):
    fitted = Catalog(scored).network("tiny")
    model = timm.create_model("test_vit", num_classes=6, img_size=32)
    head = {"head.weight": fitted.weight, "head.bias": fitted.bias}
    model.load_state_dict(fitted.body.vit.state_dict() | head)
    torch.save(model.state_dict(), tmp_path / "own.pt")
    config = new_workspace(tmp_path / "w", priors=[f"mine=test_vit@{tmp_path / 'own.pt'}"], ood=[])
    run_stages(config, "priors")
    catalog = Catalog(config)
    assert geometry(catalog.manifest("mine").spec) == ("crop", 33)
    assert geometry(start_of(config).spec) == ("squash", 32)
    cropped = Catalog(changed(config, "priors.mine.frame=own"))
    assert cropped.settings("pvit") != catalog.settings("pvit")


@pytest.mark.parametrize("setting", ["frame=own", "crop=0.9"])
def test_cropping_adds_nothing_to_a_fingerprint(scored, setting):
    catalog = Catalog(changed(scored, f"priors.tiny.{setting}"))
    assert not {"frame", "interpolation"} & {*catalog.settings("tiny"), *catalog.settings("pvit")}


def test_the_benchmark_separates_only_classes_that_differ():
    random, labels = np.random.default_rng(0), np.arange(600) % 6
    noise = random.normal(size=(600, 8)).astype(np.float32)
    assert framing.held_out_auroc(noise + 9 * np.eye(8, dtype=np.float32)[labels], labels, 0) > 99
    assert framing.held_out_auroc(noise, labels, 0) == pytest.approx(50, abs=10)
    assert framing.window(Image.new("RGB", (160, 160)), 16 / 9).size == (160, 90)

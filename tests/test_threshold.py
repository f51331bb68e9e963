"""The threshold follows the evidence, and a rare class is not flagged for being rare."""

import json
import shutil

import numpy as np
import pytest
import torch
from bundles import close, load, paths_of, scores_of
from conftest import changed, run_stages
from PIL import Image, ImageFilter

from pvit.errors import PvitError
from pvit.fitting.rare import fit_floor, rare_classes
from pvit.fitting.rows import Rows, SplitRows
from pvit.fitting.threshold import calibrate
from stages import bundle, score


def trial(seed, shift, tests=300, separate=True):
    random = np.random.default_rng(seed)
    scores = {"calibration": random.normal(size=99), "test": random.normal(shift, size=tests)}
    rows = {name: np.arange(len(each)) for name, each in scores.items()}
    splits = {name: SplitRows(each % 2, each) for name, each in rows.items()}
    result = calibrate(Rows(["a", "b"], splits, {}, "", separate), scores, 0.05, seed)
    below = result.scores.searchsorted(random.normal(shift, size=2000), "right")
    return result, np.mean((1 + below) / (len(result.scores) + 1) <= 0.05)


@pytest.mark.parametrize("shift", [0, -0.15, -0.4, -1.5])
def test_the_rate_holds_on_new_images_however_far_test_has_moved(shift):
    results, rates = zip(*(trial(seed, shift) for seed in range(200)), strict=True)
    assert 0.04 < np.mean(rates) < 0.062
    reported = np.mean([each.test.alarms / each.test.images for each in results])
    assert reported == pytest.approx(np.mean(rates), abs=0.004)
    changes = np.mean([each.threshold.split == "test" for each in results])
    assert changes < 0.12 if shift == 0 else changes > 0.8 or shift > -0.4


def test_an_easier_test_and_one_cut_from_training_change_nothing():
    assert trial(0, 1.0)[0].threshold.split == "calibration"
    assert trial(0, -1.0, separate=False)[0].threshold.split == "calibration"


def test_too_few_test_images_that_show_a_failure_are_refused():
    with pytest.raises(PvitError, match="at least 38 different test images"):
        trial(0, -3, tests=20)[0].check()


def test_a_test_set_from_another_camera_sets_the_threshold(new_workspace, images, tmp_path, cli):
    test = shutil.copytree(images / "test", tmp_path / "test")
    for path in test.glob("*/*"):
        Image.open(path).filter(ImageFilter.GaussianBlur(0.9)).save(path)
    config = new_workspace(tmp_path / "work", "train.epochs=0", test=str(test), ood=[])
    run_stages(config)
    _, out, _ = cli(config.workspace.root, "bundle")
    assert "So half of `test` sets the threshold" in out
    loaded, paths = load(config), paths_of(config, "test")
    threshold = loaded.manifest.threshold
    assert (threshold.split, len(threshold.rows)) == ("test", 75)
    used = loaded.detect([paths[row] for row in threshold.rows])
    assert sorted(scores_of(used)) == close(loaded.calibration.tolist())
    others = loaded.detect([path for row, path in enumerate(paths) if row not in threshold.rows])
    alarms = sum(each.verdict == "unknown" for each in others)
    assert alarms == loaded.manifest.test.alarms < 10
    assert alarms == sum(each.alarms for each in loaded.manifest.test_by_class.values())
    written = json.loads((config.workspace.results / "metrics.json").read_text())["false_alarms"]
    assert (written["rate"], written["threshold_from"]) == (round(100 * alarms / 75, 3), "test")


def test_the_measured_rate_follows_the_setting_without_scoring_again(workspace, monkeypatch):
    monkeypatch.setattr(score, "_compute", lambda _: pytest.fail("scored again"))
    score.run(config := changed(workspace, "bundle.false_alarm_rate=0.3"))
    written = json.loads((config.workspace.results / "metrics.json").read_text())["false_alarms"]
    measured = bundle.run(config).test
    assert written["target"] == 30
    assert written["rate"] == pytest.approx(100 * measured.alarms / measured.images, abs=0.001)


def flagged(loaded, paths):
    return np.mean([each.verdict == "unknown" for each in loaded.detect(paths)])


def test_a_rare_class_is_named_and_mostly_kept(new_workspace, images, tmp_path, cli):
    """Each digit in turn has only 8 images. One draw of 8 says little, so the mean counts."""
    spared, unspared = [], []
    for name in ("d0", "d1", "d2", "d3", "d4", "d5"):
        train = shutil.copytree(images / "train", tmp_path / name)
        removed = np.random.default_rng(0).permutation(sorted((train / name).iterdir()))[8:]
        for path in removed:
            path.unlink()
        settings = ["train.epochs=0", "score.detectors=[]", "data.shard_size=256"]
        config = new_workspace(
            tmp_path / f"{name}-run", *settings, train=str(train), test=None, ood=[]
        )
        run_stages(config)
        _, out, _ = cli(config.workspace.root, "bundle")
        assert f"Too few training images to be sure of the rate: '{name}'" in out
        loaded, fresh = load(config), [images / "train" / name / path.name for path in removed]
        assert flagged(loaded, images / "noise") > 0.9
        spared.append(flagged(loaded, fresh))
        loaded.detector.floor = None
        unspared.append(flagged(loaded, fresh))
    assert np.mean(spared) <= 0.2
    assert np.mean(unspared) > 1.5 * np.mean(spared)
    pytest.importorskip("onnxruntime")
    assert cli(tmp_path, "export-onnx", config.workspace.bundle, "rare.onnx")[0] == 0


def test_which_classes_are_rare():
    assert rare_classes(np.array([8, 130, 130, 40])).tolist() == [0]
    assert rare_classes(np.array([8, 8, 9, 12])).tolist() == []


def test_a_rare_class_of_unrelated_images_cannot_let_everything_in():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(304, 32)), np.repeat([0, 1], [4, 300])
    floor = fit_floor(features, labels, np.array([0]), level=0, spread=1)
    assert (floor(torch.randn(4000, 32)) > 0).float().mean() < 0.6


def test_a_new_order_of_the_priors_leaves_the_choice_current(new_workspace, tiny_prior, tmp_path):
    priors = [tiny_prior, tiny_prior.replace("tiny=", "other=")]
    config = new_workspace(tmp_path, "train.epochs=0", "score.detectors=[]", priors=priors, ood=[])
    run_stages(config)
    config = changed(config, "bundle.false_alarm_rate=0.1")
    reordered = config.model_copy(update={"priors": dict(reversed(config.priors.items()))})
    assert bundle.run(reordered).false_alarm_rate == 0.1

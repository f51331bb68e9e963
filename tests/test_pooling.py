"""Few images are all fitted on and all calibrated on, and the false-alarm rate still holds."""

import numpy as np
import pytest
import torch
from bundles import close, paths_of, scores_of
from conftest import changed, run_stages

import pvit
from pvit.calibration import is_flagged
from pvit.fitting.assembly import assemble
from pvit.fitting.auto import choose
from pvit.fitting.cut import Known
from pvit.fitting.fitter import Fitter
from pvit.fitting.in_memory import Part, cut_parts, head_for, outputs_by_split
from pvit.fitting.rows import NetworkRows, Rows, SplitRows
from pvit.fitting.splits import Splitter
from pvit.fitting.threshold import calibrate
from pvit.networks.spec import NetworkSpec
from stages import bundle, score
from stages.common.catalog import Catalog
from stages.common.scores import current_scores

CLASSES, NEW = ["a", "b", "c"], 900


def false_alarms(groups, copies, seed):
    """On new images, after a fit on `copies` near-copies of each of `groups` images."""
    random = np.random.default_rng(seed)
    group = np.concatenate([np.repeat(np.arange(groups), copies), groups + np.arange(NEW)])
    labels, count = group % 3, groups * copies
    rows = 3 * np.eye(24)[labels] + random.normal(size=(groups + NEW, 24))[group]
    features = torch.tensor(rows + 0.02 * random.normal(size=rows.shape), dtype=torch.float32)
    known = [Known(str(row), CLASSES[labels[row]], None) for row in range(count)]
    splitter = Splitter({"calibration": None, "val": 0.1}, 0.05, seed)
    parts = cut_parts(known, group[:count], np.zeros(count, bool), splitter)
    splits = {name: part.rows(labels) for name, part in parts.items()}
    parts["new"] = Part(np.arange(count, count + NEW), np.empty(0, int))
    head = head_for(features, labels, parts, 3)
    spec = NetworkSpec.model_construct(classes=CLASSES)
    networks = {"net": NetworkRows(spec, head, outputs_by_split(features, head, labels, parts))}
    fitter = Fitter(Rows(CLASSES, splits, networks, "net", calibration_is_cut=True))
    manifest, detector, calibration, *_ = assemble(fitter, choose(fitter), 0.05, seed)
    assert manifest.calibration_images == groups
    assert len(detector.detectors[0].landmarks) == count
    return is_flagged(calibration.numpy(), fitter.combined_scores(detector, "new"), 0.05).mean()


@pytest.mark.parametrize(("groups", "copies"), [(300, 1), (150, 3)])
def test_the_rate_holds_on_new_images(groups, copies):
    rates = [false_alarms(groups, copies, seed) for seed in range(20)]
    assert 0.03 < np.mean(rates) < 0.06


def test_tiny_classes_do_not_take_up_the_false_alarms():
    labels = {"train": [0] * 90 + [1, 1, 2, 3, 4, 5, 6, 6], "val": [0] * 9, "calibration": [0] * 20}
    splits = {n: SplitRows(np.array(own), np.arange(len(own))) for n, own in labels.items()}
    splits["test"] = SplitRows(np.arange(0), np.arange(0))
    scores = {name: np.where(own.labels > 0, -9.0, 1.0) for name, own in splits.items()}
    result = calibrate(Rows(list("abcdefg"), splits, {}, ""), scores, 0.05, seed=0)
    assert result.scores.tolist() == [1.0] * 119


def test_a_small_workspace_pools_unless_a_share_is_set(new_workspace, tmp_path):
    config = new_workspace(tmp_path, "train.epochs=0", "score.detectors=[energy]")
    run_stages(config)
    manifest = bundle.run(config)
    assert manifest.choice.pooled and manifest.calibration_images > 470
    assert manifest.test.images > 140 and "all set the threshold" in manifest.threshold.reason
    stored = current_scores(Catalog(config)).columns(config.workspace.scores)[
        "tiny", "test", "auto"
    ]
    loaded = pvit.load(config.workspace.bundle, "cpu", "float32")
    assert scores_of(loaded.detect(paths_of(config, "test"))) == close(stored.tolist())
    apart = changed(config, "data.calibration_share=0.1")
    run_stages(apart, "priors")
    assert not score.run(apart).choice.pooled
    assert bundle.run(apart).calibration_images < 50

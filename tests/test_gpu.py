"""Each stage on CUDA, against the same stage on the CPU."""

import numpy as np
import pytest
import torch
from conftest import LEARNING, LEARNT, run_stages, shell

import pvit
from stages import bundle, report, score
from stages.common.catalog import Catalog

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("bfloat16", 0.15)])
def test_stores_on_cuda_equal_those_on_the_cpu(
    new_workspace, scored, tmp_path, precision, tolerance
):
    config = new_workspace(tmp_path, "runtime.device=cuda", f"runtime.precision={precision}")
    run_stages(config, "priors")
    ours, theirs = (Catalog(each).store("tiny", "test") for each in (config, scored))
    np.testing.assert_allclose(ours.column("features"), theirs.column("features"), atol=tolerance)


def test_training_scoring_and_detection_on_cuda(new_workspace, scored, images, tmp_path):
    config = new_workspace(tmp_path, "runtime.device=cuda")
    ours, theirs = run_stages(config), run_stages(scored)
    assert ours.accuracy == pytest.approx(theirs.accuracy, abs=4)
    assert ours.rows[0].auroc == pytest.approx(theirs.rows[0].auroc, abs=4)
    report.run(config)
    bundle.run(config)
    paths = sorted((images / "digits").iterdir())
    scores = [
        [
            result.score
            for result in pvit.load(config.workspace.bundle, device, "float32").detect(paths)
        ]
        for device in ("cuda", "cpu")
    ]
    np.testing.assert_allclose(*scores, atol=0.2, rtol=0.02)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_network_learns_on_cuda(new_workspace, tmp_path, precision):
    settings = ["runtime.device=cuda", f"runtime.precision={precision}"]
    assert run_stages(new_workspace(tmp_path, *LEARNING, *settings)).accuracy["pvit"] > LEARNT


def test_a_network_learns_on_two_gpus(new_workspace, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("only one CUDA device")
    config = new_workspace(tmp_path, *LEARNING, "runtime.device=cuda", "runtime.processes=2")
    assert "in 2 processes" in shell("dvc", "repro", "predict", cwd=tmp_path).stderr
    assert score.run(config).accuracy["pvit"] > LEARNT

"""Features too wide for a covariance matrix, such as a flattened feature map."""

import pytest
import torch
from bundles import close, paths_of, scores_of
from conftest import run_stages
from safetensors.torch import load, save
from test_detectors import BOTH, HEAD, TRAIN, assert_close

import pvit
from pvit.detectors import DETECTORS, Reference, create, fit_all, projection, score_all
from pvit.detectors.projection import Projection
from pvit.metrics import auroc
from pvit.outputs import Head, Outputs
from stages import bundle

WIDTH = 50_176
PROJECTED = [name for name, kind in DETECTORS.items() if any(s.large for s in kind.statistics)]
SPREAD = torch.rand(40, WIDTH, generator=torch.Generator().manual_seed(0)) ** 40
WIDE_HEAD = Head(HEAD.weight @ torch.linalg.pinv(SPREAD).T, HEAD.bias)
FACTORY = """
import torch
from torch import nn

def make():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12 * 32 * 32, 2))
"""


def widened(rows):
    return Outputs(rows.logits, rows.features @ SPREAD, rows.prior_logits, rows.labels)


@pytest.fixture
def narrower(monkeypatch):
    """Decomposing covariances of the real projected width takes seconds each."""
    monkeypatch.setattr(projection, "PROJECTED_WIDTH", 300)


def test_the_projection_keeps_cosines():
    rows = widened(BOTH).features
    projected = Projection.seeded(WIDTH, rows.device)(rows)
    exact, found = (torch.corrcoef(torch.cat([each, -each], 1)) for each in (rows, projected))
    assert projected.shape == (len(rows), 2048)
    assert (found - exact).abs().max() < 0.07


def test_every_detector_works_in_little_memory(narrower):
    detectors, rows = {name: create(name) for name in DETECTORS}, widened(BOTH)
    assert fit_all(detectors, Reference(widened(TRAIN), WIDE_HEAD)) == {}
    scores = score_all(detectors, rows)
    for name in PROJECTED:
        assert auroc(*scores[name].chunk(2)) > 90, name
        state = detectors[name].state()
        assert sum(tensor.numel() for tensor in state.values()) < 7 * WIDTH
        copy = create(name).load_state(load(save(state)))
        assert_close(copy.score(rows), scores[name], 1e-4)
        assert_close(copy(rows.logits, rows.features), scores[name], 1e-4)
    assert all(each.isfinite().all() for each in scores.values())


@pytest.mark.parametrize("name", ["rmds-shrunk", "vim", "knn"])
def test_a_state_without_a_projection_scores_as_it_did(name, monkeypatch):
    earlier = create(name).fit(TRAIN, HEAD)
    monkeypatch.setattr(projection, "MAX_WIDTH", 20)
    monkeypatch.setattr(projection, "PROJECTED_WIDTH", 16)
    detector = create(name).fit(TRAIN, HEAD)
    assert set(detector.state()) > set(earlier.state())
    assert torch.equal(detector.load_state(earlier.state()).score(BOTH), earlier.score(BOTH))


def test_a_projection_runs_in_onnx(narrower):
    onnxruntime = pytest.importorskip("onnxruntime")
    detector, rows = create("rmds-shrunk").fit(widened(TRAIN)).eval(), widened(BOTH)
    names = ["logits", "features"]
    program = torch.onnx.export(detector, (rows.logits, rows.features), input_names=names)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (scores,) = session.run(None, {name: getattr(rows, name).numpy() for name in names})
    assert_close(scores, detector.score(rows), 1e-3)


def test_a_flattened_map_gives_a_working_bundle(new_workspace, images, tmp_path, narrower):
    (tmp_path / "model.py").write_text(FACTORY)
    prior = f"wide=factory/{tmp_path / 'model.py'}:make"
    settings = ["train.epochs=0", "score.detectors=[]", "priors.wide.own_head=false"]
    config = new_workspace(tmp_path / "w", *settings, "data.calibration_share=0.1", priors=[prior])
    assert run_stages(config).rows[0].auroc > 85
    manifest = bundle.run(config)
    exec(FACTORY, names := {})
    loaded = pvit.load(config.workspace.bundle, "cpu", "float32", {"make": names["make"]})
    assert manifest.test.alarms < 0.15 * manifest.test.images
    assert {each.verdict for each in loaded.detect((images / "noise").iterdir())} == {"unknown"}
    scores = scores_of(loaded.detect(paths_of(config, "calibration")))
    assert sorted(scores) == close(loaded.calibration.tolist())

"""What a release stored opens in every later one. The fixtures are never rewritten.

They hold some of scikit-learn's digits, by Alpaydin and Kaynak, and networks with made-up weights.
write_fixtures.py writes those of a new version.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pvit
from pvit.bundle.format import BundleManifest
from pvit.combination import Floor
from pvit.files import fingerprint
from pvit.networks.network import Network
from stores.checkpoints import Checkpoint, load_checkpoint
from stores.outputs import Store
from stores.shards import SourceManifest

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = sorted(FIXTURES.glob("v*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)


def test_the_current_version_has_its_fixture():
    assert VERSIONS[-1].name == f"v{SourceManifest.VERSION}"


@each_version
def test_shards_store_and_bundle_open_and_agree(folder):
    manifest = SourceManifest.read(folder / "shards", "")
    manifest.verify(folder / "shards")
    indexes = [shard.index() for shard in manifest.split(folder / "shards", "test").shards]
    images = [index.read(row) for index in indexes for row in range(len(index.paths))]
    store = Store.open(folder / "test.zarr", "")
    store.verify()
    assert store.column("paths").tolist() == [path for index in indexes for path in index.paths]
    assert store.column("labels").tolist() == [0, 0, 1, 1, 2, 2]
    bundle = pvit.load(folder / "bundle", "cpu", "float32")
    results, expected = bundle.detect(images), json.loads((folder / "expected.json").read_text())
    assert [result.class_name for result in results] == expected["classes"]
    np.testing.assert_allclose([result.score for result in results], expected["scores"], atol=0.02)
    confidences = expected.get("confidences", [None] * len(results))
    assert [result.confidence for result in results] == pytest.approx(confidences, abs=0.01)


@each_version
def test_a_checkpoint_opens(folder):
    network = folder / ("bundle/networks/1" if folder.name == "v1" else "trained")
    trained, resumed = (Network.load(network, "") for _ in range(2))
    resumed.weight.data.zero_()
    optimiser = torch.optim.AdamW(resumed.parameters())
    inputs = Checkpoint.read(folder / "checkpoint", "").fingerprint
    assert load_checkpoint(folder / "checkpoint", inputs, resumed, optimiser).step == 10
    assert torch.equal(resumed.weight, trained.weight)
    assert optimiser.state[resumed.weight]["exp_avg_sq"].sum() > 0


def test_the_groups_of_version_2_open():
    folder = FIXTURES / "v2/grouped-shards"
    manifest = SourceManifest.read(folder, "")
    manifest.verify(folder)
    assert sum(manifest.group_counts.values()) == manifest.rows - 3
    named = []
    for group in manifest.groups(folder):
        items = list(manifest.split(folder, group.split).items())
        assert [items[row].path for row in group.rows] == group.paths
        named += [items[row].group for row in group.rows]
    assert sorted(named) == ["0-1", "0-1", "1-1", "1-1", "2-1", "2-1"]


def test_the_bundle_of_version_2_has_a_rare_class_a_padded_frame_and_its_thresholds_rows():
    folder = FIXTURES / "v2/bundle"
    manifest = BundleManifest.open(folder)
    assert list(manifest.choice.rare.images) == ["2"]
    assert manifest.network(folder, "tiny").spec.preprocessing.pad
    assert len(manifest.threshold.rows) == manifest.calibration_images
    assert list(manifest.test_by_class) == manifest.classes


def test_the_floor_of_version_2_gives_the_same_scores(monkeypatch):
    folder = FIXTURES / "v2"
    shards = folder / "grouped-shards"
    images = [item.data for item in SourceManifest.read(shards, "").split(shards, "train").items()]
    bundle = pvit.load(folder / "bundle", "cpu", "float32")
    expected = json.loads((folder / "expected.json").read_text())["train_scores"]
    np.testing.assert_allclose([each.score for each in bundle.detect(images)], expected, atol=0.02)
    monkeypatch.setattr(Floor, "forward", lambda _, rows: torch.full((len(rows),), -torch.inf))
    assert not np.allclose([each.score for each in bundle.detect(images)], expected, atol=0.02)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    body = {"format_version": 99}
    (tmp_path / "manifest.json").write_text(json.dumps(body | {"checksum": fingerprint(body)}))
    with pytest.raises(pvit.PvitError, match="Upgrade pvit"):
        pvit.load(tmp_path)

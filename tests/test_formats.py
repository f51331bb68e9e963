"""What a release stored opens in every later one. The fixtures are never rewritten.

They hold six of scikit-learn's digits, by Alpaydin and Kaynak, and networks with made-up weights.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pvit
from pvit.files import fingerprint
from pvit.networks.network import Network
from stores.checkpoints import Checkpoint, load_checkpoint
from stores.outputs import Store
from stores.shards import SourceManifest

VERSIONS = sorted((Path(__file__).parent / "fixtures").glob("v*"))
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


@each_version
def test_a_checkpoint_opens(folder):
    trained, resumed = (Network.load(folder / "bundle/networks/1", "") for _ in range(2))
    resumed.weight.data.zero_()
    optimiser = torch.optim.AdamW(resumed.parameters())
    inputs = Checkpoint.read(folder / "checkpoint", "").fingerprint
    assert load_checkpoint(folder / "checkpoint", inputs, resumed, optimiser).step == 10
    assert torch.equal(resumed.weight, trained.weight)
    assert optimiser.state[resumed.weight]["exp_avg_sq"].sum() > 0


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    body = {"format_version": 99}
    (tmp_path / "manifest.json").write_text(json.dumps(body | {"checksum": fingerprint(body)}))
    with pytest.raises(pvit.PvitError, match="Upgrade pvit"):
        pvit.load(tmp_path)

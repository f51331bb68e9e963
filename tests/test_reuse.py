"""An image that a network has seen is not run again."""

import numpy as np
import pytest

from pvit.files import remove
from stages.common import inference
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks


@pytest.fixture
def seen(monkeypatch):
    """For each image that goes through any networks, their names."""
    names, real = [], inference.run_batch

    def counting(group, pixels, logits):
        outputs = real(group, pixels, logits)
        names.extend([tuple(outputs)] * len(next(iter(pixels.values()))))
        return outputs

    monkeypatch.setattr(inference, "run_batch", counting)
    return names


def test_a_sample_of_shards_is_reused_for_the_rest(workspace, seen):
    catalog = Catalog(workspace)
    split, expected = catalog.split("train"), catalog.store("tiny", "train").column("features")
    remove(catalog.store_folder("tiny", "train"))
    run = inference.Inference(catalog, Ranks(), {"tiny": catalog.network("tiny")})
    run.compute("train", ["tiny"], shards=2)
    sample = [chunk["features"] for chunk in run.labelled("tiny", "train", split.classes, shards=2)]
    np.testing.assert_allclose(np.concatenate(sample), expected[:128], atol=1e-4)
    assert len(seen) == 128
    run.fill({"train": ["tiny"]})
    assert len(seen) == split.rows

"""An image that a network has seen is not run again."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
from conftest import changed, run_stages

from pvit.files import remove
from pvit.networks import runner
from stages.common import inference
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks


@pytest.fixture
def seen(monkeypatch):
    """For each image that goes through any networks, their names."""
    names, real = [], runner.run_batch

    def counting(group, pixels, logits):
        outputs = real(group, pixels, logits)
        names.extend([tuple(outputs)] * len(next(iter(pixels.values()))))
        return outputs

    monkeypatch.setattr(runner, "run_batch", counting)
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


def test_the_networks_copies_are_freed_without_the_garbage_collector(workspace):
    catalog = Catalog(workspace)
    remove(catalog.store_folder("tiny", "val"))
    gc.disable()
    try:
        run = inference.Inference(catalog, Ranks(), {"tiny": catalog.network("tiny")})
        run.compute("val", ["tiny"])
        copy = weakref.ref(run._runner(("tiny",)).group.networks["tiny"])
        del run
        assert copy() is None
    finally:
        gc.enable()


@pytest.fixture
def own(new_workspace, images, tmp_path):
    """A workspace with the priors' stores, on images that a test may change."""
    folder = shutil.copytree(images, tmp_path / "images")
    sources = {name: str(folder / name) for name in ("train", "test")}
    config = new_workspace(tmp_path / "w", ood=[f"digits={folder / 'digits'}"], **sources)
    run_stages(config, "priors")
    return config, folder


def features_by_image(config, name="tiny"):
    catalog = Catalog(config)
    return {
        item.data: row
        for split in config.splits
        for item, row in zip(
            catalog.split(split).items(), catalog.store(name, split).column("features"), strict=True
        )
    }


def assert_same_features(before, after):
    shared = before.keys() & after.keys()
    assert len(shared) > 600
    assert all(np.array_equal(before[image], after[image]) for image in shared)


def test_only_new_images_run_after_adding_removing_relabelling_and_moving(own, seen, cli):
    config, folder = own
    before = features_by_image(config)
    moves = [("train/d0", "train/d1"), ("train/d2", "test/d2"), ("test/d3", "train/d3")]
    for source, target in [*moves, ("digits", "train/d4"), ("train/d5", "digits")]:
        shutil.move(min((folder / source).iterdir()), folder / target)
    shutil.copy(min((folder / "train/d4").iterdir()), folder / "test/d4/both.png")
    max((folder / "train/d1").iterdir()).unlink()
    assert cli(config.workspace.root, "pack")[0] == 0
    for number, target in enumerate(["train/d0", "test/d0", "test/d5"]):
        shutil.copy(folder / f"noise/{number}.png", folder / target / "new.png")
    for target in ("digits/again.png", "digits/twice.png"):
        shutil.copy(folder / "noise/3.png", folder / target)
    for command in (["pack", "train"], ["pack", "test"], ["pack"], ["precompute-priors"]):
        assert cli(config.workspace.root, *command)[0] == 0
    assert len(seen) == 4
    after = features_by_image(config)
    assert_same_features(before, after)
    assert not list(config.workspace.parts.rglob("*"))
    remove(config.workspace.priors)
    run_stages(config, "priors")
    for image, row in features_by_image(config).items():
        np.testing.assert_allclose(after[image], row, atol=1e-4)


def test_no_image_runs_after_a_new_cut_or_a_new_name(own, seen):
    config, _ = own
    before, file = features_by_image(config), config.workspace.root / "params.yaml"
    text = file.read_text().replace("  tiny:", "  small:").replace("  digits:", "  others:")
    file.write_text(text.replace('["digits"]', "[]").replace("seed: 0", "seed: 1"))
    run_stages(config := changed(config), "priors")
    assert_same_features(before, features_by_image(config, "small"))
    assert not seen


def test_a_second_prior_runs_alone_on_the_old_images(own, seen):
    config, folder = own
    shutil.copy(folder / "noise/0.png", folder / "test/d0/new.png")
    second = config.priors["tiny"].model_dump(include={"model", "weights"}) | {"crop": 0.7}
    run_stages(changed(config, f"priors.other={json.dumps(second)}"), "priors")
    assert sum("other" in names for names in seen) == 731
    assert sum("tiny" in names for names in seen) == 1


def test_remembered_digests_do_not_pile_up_and_damage_to_them_is_harmless(own, seen):
    config, _ = own
    before = features_by_image(config)
    for seed in (1, 2, 3):
        run_stages(config := changed(config, f"seed={seed}"), "pack")
    files = sorted(config.workspace.digests.iterdir())
    assert sum(len(json.loads(file.read_text())) for file in files) == 480
    lost = json.loads(files[0].read_text())
    files[0].write_text(json.dumps(lost[::-1]))
    run_stages(config, "priors")
    assert len(seen) == len(lost)
    for image, row in features_by_image(config).items():
        np.testing.assert_allclose(before[image], row, atol=1e-4)

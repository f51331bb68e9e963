"""`scan`, `teach` and `calibrate` on bundles that pool their images or read several networks."""

import shutil

import pytest
import timm
import torch
from bundles import bundled_copy, close, examples, load, scores_of
from PIL import Image
from safetensors.torch import save_file

import pvit

EXACT = {"device": "cpu", "precision": "float32"}


def figures(results):
    return [(each.verdict, each.p_value) for each in results]


@pytest.fixture(scope="module")
def pooled(images, tiny_prior):
    bundle = pvit.fit(images / "train", priors=tiny_prior, image_size=32, **EXACT)
    assert bundle.manifest.choice.pooled
    return bundle


def test_scan_flags_at_a_rate_that_the_kept_rows_are_too_few_for(pooled, images):
    scan = pooled.scan(images / "noise", 0.005)
    assert figures(scan) == figures(pooled.detect(images / "noise", 0.005))
    assert {each.verdict for each in scan} == {"unknown"}
    assert "judged by itself" in scan.notes[-1]


def test_teach_calibrates_on_all_that_it_does_not_fit_and_says_so(pooled, images):
    taught = pooled.teach(unknown=sorted((images / "digits").iterdir())[:5])
    count, before = len(taught.calibration), len(pooled.calibration)
    assert count == before - len(pooled.known_rows)
    assert set(pooled.kept.calibration.scores.tolist()) <= set(pooled.calibration.tolist())
    assert f"threshold now comes from {count} of the {before} calibration" in str(taught.changes)


def test_a_prior_that_only_feeds_pvit_is_run_but_not_kept(scored, images, tmp_path):
    bundle = load(bundled_copy(scored, tmp_path / "workspace", "pvit/knn"))
    assert (list(bundle.networks), list(bundle.known_rows.features)) == (["tiny", "pvit"], ["pvit"])
    bundle.teach(known={"noise": images / "noise"}).save(tmp_path / "taught")
    (result,) = pvit.load(tmp_path / "taught", **EXACT).scan([images / "noise/0.png"])
    assert (result.verdict, result.class_name) == ("known", "noise")
    assert result.heat_map(images / "train").from_images


def test_networks_of_two_sizes_and_the_manuals_onnx_example(
    images, tiny_prior, tmp_path, monkeypatch
):
    pytest.importorskip("onnxruntime")
    from pvit.onnx import export

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    save_file(timm.create_model("resnet10t", num_classes=0).state_dict(), "other.safetensors")
    paths = sorted((images / "train").rglob("*.png"))[:160:3]
    bundle = pvit.fit(
        paths,
        [path.parent.name for path in paths],
        priors=[tiny_prior, "other=timm/resnet10t@other.safetensors"],
        detector="tiny/knn + other/knn",
        **EXACT,
    )
    assert len({each.size for each in bundle.group.preprocessings}) == 2
    assert len({own.shape[1] for own in bundle.known_rows.features.values()}) == 2
    noise = sorted((images / "noise").iterdir())[:8]
    taught = bundle.teach(unknown=noise[:3])
    assert {each.verdict for each in taught.scan(noise)} == {"unknown"}
    taught.save("taught")
    export("taught", "detector.onnx")
    Image.open(noise[4]).resize((90, 61)).save("photo.jpg")
    (example,), names = examples("python", onnx=True), {}
    exec(example, names)
    assert names["scores"].tolist() == pytest.approx(scores_of(taught.detect(["photo.jpg"])), 0.01)


def test_calibrate_takes_a_folder_with_loose_images_and_subfolders(pooled, images, tmp_path):
    shutil.copytree(images / "test/d0", tmp_path / "sample")
    shutil.copytree(images / "test/d1", tmp_path / "sample/later")
    listed = pooled.calibrate(sorted((tmp_path / "sample").rglob("*.png")))
    new = pooled.calibrate(tmp_path / "sample")
    assert new.calibration.tolist() == close(listed.calibration.tolist())

"""`scan`, `teach` and `calibrate` on a real bundle, through the Python API and `params.yaml`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bundles import close, contents, load, scores_of, threshold_paths
from conftest import changed
from PIL import Image

import pvit
from pvit import PvitError
from pvit.bundle.format import ROWS_FILE
from stages import bundle

V1 = Path(__file__).parent / "fixtures" / "v1" / "bundle"


def files(folder):
    return sorted(folder.rglob("*.png"))


def flagged(results):
    return sum(each.verdict == "unknown" for each in results) / len(results)


@pytest.fixture(scope="module")
def known(images):
    return files(images / "test")


@pytest.fixture(scope="module")
def unknown(images):
    return files(images / "digits")


@pytest.fixture(scope="module")
def noise(images):
    return files(images / "noise")


@pytest.fixture(scope="module")
def calibration(bundled, loaded):
    return threshold_paths(bundled, loaded)


@pytest.fixture(scope="module")
def taught(loaded, unknown, noise):
    return loaded.teach(unknown=unknown[::4], known={"noise": noise[:10]})


def test_the_kept_rows_name_no_folder_of_this_machine(bundled, loaded, images):
    rows = loaded.known_rows
    assert all((images / "train" / name).is_file() for name in rows.names)
    assert [name[:2] for name in rows.names] == [loaded.classes[n] for n in rows.labels]
    assert str(images).encode() not in (bundled.workspace.bundle / ROWS_FILE).read_bytes()
    assert sorted(loaded.kept.calibration.scores.tolist()) == loaded.calibration.tolist()


def test_scan_gives_a_result_for_each_image_and_groups(loaded, known, noise):
    with torch.autocast("cpu"):  # A caller's own must not reach the regression.
        scan = loaded.scan(iter([b"no image", *known, *noise]))
    assert [each.path for each in scan] == [None, *map(str, known + noise)]
    assert scan[0].verdict == "error"
    assert flagged(scan[1:151]) < 0.15
    assert len({each.path for each in scan.groups[0]} & set(map(str, noise))) >= 30
    assert {(each.group, each.verdict) for each in scan.groups[0]} == {(1, "unknown")}
    assert scan.unknown_share.low < 40 / 190 < scan.unknown_share.high
    assert not scan.drift


def test_scan_says_what_it_cannot_do(loaded, known, noise):
    assert (len(loaded.scan([])), loaded.scan([]).notes) == (0, ["There are no images."])
    assert loaded.scan([b"x"]).notes == ["No image could be read."]
    scan = loaded.scan([*known[:20], noise[0]], false_discovery_rate=0.01)
    assert flagged(scan) == 0
    assert "calibration images are too few" in scan.notes[0]
    with pytest.raises(PvitError, match="not both"):
        loaded.scan(known, 0.1, 0.1)
    with pytest.raises(PvitError, match="between 0 and 1"):
        loaded.scan(known, false_discovery_rate=10)


def test_teach_catches_more_and_adds_a_class(loaded, taught, known, unknown, noise):
    unseen = [path for path in unknown if path not in unknown[::4]]
    assert flagged(taught.detect(unseen)) > flagged(loaded.detect(unseen)) + 0.1
    assert flagged(taught.detect(known)) < 0.15
    answers = [(each.verdict, each.class_name) for each in taught.detect(noise[10:])]
    assert answers.count(("known", "noise")) >= 24
    assert "Known examples: 10 of 10 were flagged before, 0 now." in str(taught.changes)
    assert (loaded.changes, loaded.lessons, len(loaded.classes)) == (None, None, 6)


def test_a_taught_bundle_is_saved_whole_and_taught_again(loaded, taught, unknown, noise, tmp_path):
    loaded.teach(unknown=unknown[::4] + noise[:1]).save(tmp_path / "first")
    # The wrong mark is put right, and the result is as if it had never been made.
    again = pvit.load(tmp_path / "first", "cpu", "float32").teach(
        known=(noise[:10], ["noise"] * 10)
    )
    again.save(tmp_path / "second")
    again = pvit.load(tmp_path / "second", "cpu", "float32")
    assert again.classes == [*loaded.classes, "noise"]
    assert again.manifest.taught == taught.manifest.taught
    some = unknown[:20] + noise[-5:]
    assert scores_of(again.detect(some)) == close(scores_of(taught.detect(some)))


def test_false_alarms_that_are_marked_known_never_calibrate(loaded, known, calibration):
    others = [path for path in known if str(path) not in calibration]
    lowest = [each.path for each in sorted(loaded.detect(others), key=lambda r: r.score)[:4]]
    new = loaded.teach(known=lowest)
    assert flagged(new.detect(lowest)) == 0
    assert len(new.calibration) == len(loaded.calibration)
    assert new.classes == loaded.classes


def test_calibration_images_are_not_taught(loaded, calibration):
    new = loaded.teach(known=calibration[:3])
    assert "left out, since they set the threshold: 3." in str(new.changes)


def test_a_calibration_image_loses_its_wrong_mark(loaded, calibration):
    again = loaded.teach(unknown=calibration[0]).teach(known=calibration[0])
    assert (again.manifest.taught.unknown, again.lessons) == (0, None)
    assert again.calibration.tolist() == loaded.calibration.tolist()


def test_an_image_without_a_class_does_not_join_the_class_none(loaded, known, noise):
    new = loaded.teach(known={"None": noise[:3], None: known[:1]})
    assert new.manifest.taught.known == {"None": 3, loaded.detect(known[0]).class_name: 1}


def test_loose_images_beside_class_folders_are_taught_too(loaded, known, noise, tmp_path):
    (tmp_path / "noise").mkdir()
    for path in noise[:3]:
        shutil.copy(path, tmp_path / "noise")
    shutil.copy(known[0], tmp_path)
    counts = {"noise": 3, loaded.detect(known[0]).class_name: 1}
    assert loaded.teach(known=tmp_path).manifest.taught.known == counts
    pairs = ([*noise[:3], known[0]], ["noise", "noise", "noise", None])
    assert loaded.teach(known=pairs).manifest.taught.known == counts


def test_bad_examples_are_named(loaded, unknown, images, tmp_path):
    for message, arguments in {
        "nothing to teach": {},
        "does not exist": {"unknown": [*unknown[:20], tmp_path / "moved.png"]},
        "no images in": {"unknown": tmp_path},
        "marked unknown and also known": {"unknown": unknown[:1], "known": {"d0": unknown[:1]}},
        "two spellings": {"known": {"six": unknown[:1], "SIX": unknown[1:2]}},
    }.items():
        with pytest.raises(PvitError, match=message):
            loaded.teach(**arguments)
    wrong = loaded.teach(unknown=images / "train" / loaded.known_rows.names[0])
    assert "training images: 1. Check those marks." in str(wrong.changes)


def test_calibrate_restores_the_rate_after_a_new_camera(taught, known, images, tmp_path):
    darker = [np.asarray(Image.open(path)) // 3 + 80 for path in known]
    assert flagged(taught.detect(darker[1::2])) > 0.3
    new = taught.calibrate(darker[::2] + darker[:2:2])
    assert flagged(new.detect(darker[1::2])) < 0.15
    assert flagged(new.scan(darker[1::2])) < 0.2
    assert "Copies that are left out: 1." in str(new.changes)
    assert new.classes == taught.classes
    new.save(tmp_path / "new")
    assert "on at least 98." in pvit.load(tmp_path / "new").scan(darker[1:6:2], 0.02).notes[0]
    with pytest.raises(PvitError, match="are training images"):
        taught.calibrate(images / "train" / "d0")
    with pytest.raises(PvitError, match="at least 19 different images"):
        taught.calibrate(known[:5])


def test_a_bundle_of_the_first_format_calibrates_and_says_how_to_get_more(known, tmp_path):
    old = pvit.load(V1, "cpu", "float32")
    assert old.known_rows is None
    for command in (old.scan, old.teach):
        with pytest.raises(PvitError, match=r"earlier release(?s:.*)dvc repro"):
            command(known)
    old.calibrate(known[::3]).save(tmp_path / "new")
    expected = sorted(scores_of(old.detect(known[::3])))
    assert pvit.load(tmp_path / "new", "cpu").calibration.tolist() == pytest.approx(
        expected, abs=0.1
    )


def test_params_yaml_gives_the_bundle_that_teach_gives(bundled, taught, unknown, noise, tmp_path):
    root = shutil.copytree(bundled.workspace.root, tmp_path / "workspace")
    for folder, paths in {"odd": unknown[::4], "more/noise": noise[:10]}.items():
        (root / folder).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, root / folder)
    config = changed(bundled.at(root), "bundle.unknown=[odd]", "bundle.known=[more]")
    first = bundle.run(config)
    assert scores_of(load(config).detect(unknown)) == close(scores_of(taught.detect(unknown)))
    before = contents(config.workspace.bundle)
    assert (bundle.run(config), contents(config.workspace.bundle)) == (first, before)
    shutil.copy(unknown[1], root / "odd")
    assert bundle.run(config).taught.unknown == first.taught.unknown + 1


def test_a_taught_bundle_exports_to_onnx(taught, unknown, noise, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from pvit.onnx import export

    taught.save(tmp_path / "taught")
    export(tmp_path / "taught", tmp_path / "taught.onnx")
    paths, (prepare,) = unknown[:6] + noise[-6:], taught.group.preprocessings
    pixels = np.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    session = onnxruntime.InferenceSession(tmp_path / "taught.onnx")
    labels, scores, _, confidences = session.run(None, {"images": pixels})
    expected = taught.detect(paths)
    assert [taught.classes[label] for label in labels] == [each.class_name for each in expected]
    assert scores.tolist() == pytest.approx(scores_of(expected), rel=1e-2, abs=1e-2)
    assert confidences.tolist() == close([each.confidence for each in expected])


def test_a_bundle_of_one_class_scans_and_gains_a_class(tiny_prior, images, known, noise):
    good = pvit.fit(images / "train/d0", priors=tiny_prior, image_size=32, device="cpu")
    assert "/" not in "".join(good.known_rows.names)
    assert flagged(good.scan(known[:25] + noise)[25:]) == 1
    assert "Most of this batch" in good.scan(noise).notes[0]
    results = good.teach(known={"noise": noise[:10]}).detect([known[0], noise[0]])
    assert [(each.class_name, each.confidence) for each in results] == [
        ("known", None),
        ("noise", None),
    ]

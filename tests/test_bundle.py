"""The bundle stage, and the Python API on what it writes."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bundles import bundled_copy, close, contents, load, paths_of, scores_of, threshold_paths
from conftest import run_stages, shell
from PIL import Image
from safetensors.torch import load_file

import pvit
from pvit.bundle.format import BundleManifest
from pvit.calibration import p_values
from pvit.combination import Combination
from pvit.detectors import create
from pvit.files import remove
from pvit.fitting.weights import FIXED_SUM
from pvit.hardware import Hardware
from pvit.terms import Term
from stages import bundle
from stages.common.catalog import Catalog
from stores.scores import Scores


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_live_scores_equal_stored_scores_in_any_batch_size_and_order(bundled, loaded, batch_size):
    folder, network = bundled.workspace.scores, loaded.manifest.choice.classifier
    stored = Scores.read(folder, "").columns(folder)
    for split in ("test", "ood-noise"):
        paths = paths_of(bundled, split)
        order = np.random.default_rng(0).permutation(len(paths))[: 10 * (batch_size or 15)]
        results = list(loaded.stream((paths[n] for n in order), batch_size=batch_size))
        assert [each.path for each in results] == [paths[n] for n in order]
        assert scores_of(results) == close(stored[network, split, "auto"][order])
        predicted = stored[network, split, "predicted"][order]
        assert [each.class_name for each in results] == [f"d{n}" for n in predicted]


def test_verdicts_follow_the_calibration_images_and_the_chosen_rate(bundled, loaded):
    known = threshold_paths(bundled, loaded)
    calibration = np.array(scores_of(loaded.detect(known)))
    assert loaded.calibration.tolist() == close(sorted(calibration))
    test = [path for path in paths_of(bundled, "test") if path not in known]
    for rate in (0.3, None):
        results = loaded.detect(test, rate)
        expected = [(1 + (calibration <= r.score).sum()) / (len(calibration) + 1) for r in results]
        assert [each.p_value for each in results] == expected
        unknown = [each.verdict == "unknown" for each in results]
        assert unknown == [p <= (rate or 0.05) for p in expected]
    stated = loaded.manifest.test
    assert (stated.alarms, stated.images) == (sum(unknown), len(test))
    assert stated.low <= stated.alarms / len(test) < stated.high
    for rate, cause in {0.001: "at least 999 calibration images", 5: "between 0 and 1"}.items():
        with pytest.raises(pvit.PvitError, match=cause):
            loaded.stream(test, rate)


def test_the_mean_false_alarm_rate_over_20_splits_is_within_a_point(scored):
    from sklearn.datasets import load_digits
    from sklearn.linear_model import RidgeClassifier

    digits, features = load_digits(), {}
    for precision in ("float32", "bfloat16"):
        network = Catalog(scored).network("tiny").for_inference(Hardware.choose("cpu", precision))
        pictures = map(Image.fromarray, (digits.images * 255 / 16).astype(np.uint8))
        pixels = np.stack([network.spec.preprocessing(each.convert("RGB")) for each in pictures])
        features[precision] = network(torch.from_numpy(pixels)).features
    assert not torch.equal(*features.values())
    rates = torch.tensor([0.01, 0.05, 0.1], dtype=torch.float64)
    for precision, stored in features.items():
        measured = []
        for seed in range(20):
            order = np.random.default_rng(seed).permutation(len(stored))
            train, val, calibration, test = np.split(order, [500, 599, 1198])
            ridge = RidgeClassifier().fit(stored[train].double().numpy(), digits.target[train])
            head = pvit.Head(torch.tensor(ridge.coef_), torch.tensor(ridge.intercept_))
            rows = pvit.Outputs(head(stored), stored, labels=digits.target)
            live = pvit.Outputs(head(features["float32"]), features["float32"])
            fitted = [create(name).fit(rows[train], head) for name in FIXED_SUM]
            terms = [
                Term(network="tiny", detector=each.name).standardised(each.score(rows[val]))
                for each in fitted
            ]
            detector = Combination(terms, fitted)
            known = detector.score({"tiny": rows[calibration]}).sort().values
            found = p_values(known, detector.score({"tiny": live[test]}))
            measured.append((found[:, None] <= rates).double().mean(dim=0))
        means = torch.stack(measured).mean(dim=0)
        print(f"\n| {precision} | float32 |", *(f"{mean:.2%} |" for mean in means))
        assert means.tolist() == pytest.approx(rates.tolist(), abs=0.01)


def test_a_bundle_runs_in_bfloat16_and_under_a_callers_autocast(bundled, loaded):
    paths = paths_of(bundled, "test")[:40]
    exact = scores_of(loaded.detect(paths))
    reduced = scores_of(pvit.load(bundled.workspace.bundle, "cpu", "bfloat16").detect(paths))
    assert reduced != exact
    assert np.corrcoef(reduced, exact)[0, 1] > 0.98
    with torch.autocast("cpu", torch.bfloat16):
        assert scores_of(loaded.detect(paths)) == exact


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_of_the_cpu(bundled, loaded):
    paths = paths_of(bundled, "test")
    expected = scores_of(loaded.detect(paths))
    for precision in ("float32", "auto"):
        found = scores_of(pvit.load(bundled.workspace.bundle, "cuda", precision).detect(paths))
        assert np.corrcoef(found, expected)[0, 1] > 0.98


def test_threads_share_one_bundle(bundled, loaded):
    paths = paths_of(bundled, "test")
    jobs = [paths[n : n + 1 + n % 3] for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(loaded.detect, jobs)) == [loaded.detect(job) for job in jobs]


def test_every_form_of_an_image_gets_one_score(loaded, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    expected, first = loaded.detect(path), pixels.transpose(2, 0, 1)
    assert isinstance(expected, pvit.Detection)
    with Image.open(path) as opened:
        assert loaded.detect(str(path)) == loaded.detect(opened) == expected
    arrays = [pixels, first, torch.tensor(pixels), torch.tensor(first)]
    forms = [path.read_bytes(), bytearray(path.read_bytes()), Image.fromarray(pixels), *arrays]
    assert {(r.path, r.score) for r in map(loaded.detect, forms)} == {(None, expected.score)}
    for many in (forms, iter(forms)):
        assert scores_of(loaded.detect(many)) == close([expected.score] * len(forms))
    for array in arrays:
        assert scores_of(loaded.detect(array[None][[0, 0]])) == close([expected.score] * 2)
    assert loaded.detect([path]) == [expected]
    assert loaded.detect([]) == loaded.detect(pixels[None][:0]) == []
    strip = pixels[:3]
    assert loaded.detect(strip) == loaded.detect(torch.tensor(strip).permute(2, 0, 1))
    assert loaded.detect(strip) == loaded.detect(Image.fromarray(strip))
    wrong = [pixels / 255, torch.tensor(first).bfloat16(), pixels[..., :2], None, 7]
    assert all("uint8" in loaded.detect(each).error for each in wrong)


def test_a_stream_reads_little_ahead_and_survives_a_reused_buffer(loaded):
    buffer, taken = np.zeros((8, 8), np.uint8), []

    def frames():
        for level in range(10_000):
            buffer[:] = 40 * level % 256
            taken.append(level)
            yield buffer

    stream = loaded.stream(frames(), batch_size=4)
    found = [next(stream) for _ in range(4)]
    assert len(taken) < 100
    expected = loaded.detect([np.full_like(buffer, 40 * level) for level in range(4)])
    assert found == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_or_infinity_from_a_network_is_an_error_for_that_image_alone(bundled, loaded, value):
    def spoil(_module, _inputs, features):
        features[1, 0] = value

    paths = paths_of(bundled, "test")[:3]
    sound = loaded.detect(paths)
    modules = dict(loaded.group.networks["tiny"].named_modules())
    last = next(module for name, module in modules.items() if name.endswith("fc_norm"))
    with last.register_forward_hook(spoil):
        results = loaded.detect(paths)
    assert results[1] == pvit.Detection(paths[1], "error", error="the network gave NaN or infinity")
    assert scores_of(results[::2]) == close(scores_of(sound[::2]))


@pytest.mark.parametrize(
    ("detector", "networks"), [("tiny/vim", ["tiny"]), ("pvit/pge-ed", ["tiny", "pvit"])]
)
def test_a_bundle_holds_only_the_networks_that_it_needs(scored, tmp_path, detector, networks):
    config = bundled_copy(scored, tmp_path / "workspace", detector)
    own = load(config)
    assert own.manifest.networks == networks
    assert len(list(config.workspace.bundle.rglob("weights.safetensors"))) == len(networks)
    stored = load_file(config.workspace.scores / "scores.safetensors")
    found = scores_of(own.detect(paths_of(config, "test")[:20]))
    assert found == close(stored[detector.replace("/", "/test/")][:20].tolist())


def test_the_stage_needs_no_ood_set_and_skips_or_repairs(bundled, workspace, cli):
    root, folder = workspace.workspace.root, workspace.workspace.bundle
    for path in list(root.glob("artifacts/**/ood-*")):
        remove(path)
    code, out, _ = cli(root, "bundle")
    assert code == 0
    assert re.search(r"on `test`: \d+ of \d+, [\d.]+% \(95% interval [\d.]+% to [\d.]+%\)", out)
    expected = contents(bundled.workspace.bundle)
    assert contents(folder) == expected
    assert not any(bytes(root.parents[1]) in data for data in expected.values())
    assert cli(root, "bundle") == (0, out, "The bundle is current.\n")
    (folder / "networks/0/weights.safetensors").write_bytes(b"")
    assert cli(root, "bundle") == (0, out, "")
    assert contents(folder) == expected
    assert "Run `pipeline score`." in cli(root, "bundle", "--set", "bundle.detector=tiny/msp")[2]
    assert "at least 999" in cli(root, "bundle", "--set", "bundle.false_alarm_rate=0.001")[2]
    assert contents(folder) == expected
    assert "for 20% false" in cli(root, "bundle", "--set", "bundle.false_alarm_rate=0.2")[1]


def test_the_stage_needs_no_source_images(new_workspace, images, tmp_path):
    shutil.copytree(images / "train", tmp_path / "train")
    settings = ("train.epochs=0", "bundle.detector=tiny/energy", "score.detectors=[energy]")
    options = {"train": str(tmp_path / "train"), "test": None, "ood": []}
    run_stages(config := new_workspace(tmp_path / "workspace", *settings, **options))
    shutil.rmtree(tmp_path / "train")
    assert bundle.run(config).choice.formula == "tiny/energy"


def test_without_training_images_the_folder_is_empty(new_workspace, tmp_path, cli):
    config = new_workspace(tmp_path, train=None)
    code, out, err = cli(tmp_path, "bundle")
    assert (code, out) == (0, "")
    assert "No bundle is made" in err
    with pytest.raises(pvit.PvitError, match=r"is empty.* training images"):
        load(config)
    with pytest.raises(pvit.PvitError, match="is no bundle"):
        pvit.load(tmp_path)


def test_each_file_is_refused_when_damaged_cut_or_missing(bundled, tmp_path):
    folder = shutil.copytree(bundled.workspace.bundle, tmp_path / "bundle")
    files = contents(folder)
    assert {name.suffix for name in files} == {".json", ".safetensors"}
    for name, data in files.items():
        at = len(data.rstrip(b'"}\n')) - 1
        for damaged in (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], data[:-9], None):
            (folder / name).unlink()
            if damaged:
                (folder / name).write_bytes(damaged)
            with pytest.raises(pvit.PvitError, match=re.escape(str(name))):
                pvit.load(folder)
        (folder / name).write_bytes(data)


def test_a_swapped_network_or_a_later_format_is_refused(bundled, tmp_path, monkeypatch):
    folder = shutil.copytree(bundled.workspace.bundle, tmp_path / "bundle")
    shutil.copytree(bundled.workspace.weights / "pvit", folder / "networks/0", dirs_exist_ok=True)
    with pytest.raises(pvit.PvitError, match="from another bundle"):
        pvit.load(folder)
    manifest = BundleManifest.open(bundled.workspace.bundle)
    with monkeypatch.context() as later:
        later.setattr(BundleManifest, "VERSION", 99)
        manifest.write(folder)
    with pytest.raises(pvit.PvitError, match=r"format version 99.*Upgrade"):
        pvit.load(folder)


def test_names_in_the_manifest_are_never_paths(scored, tmp_path):
    config = bundled_copy(scored, tmp_path / "workspace", "tiny/msp")
    folder, image = config.workspace.bundle, paths_of(config, "test")[0]
    expected = load(config).detect(image)
    text = BundleManifest.open(folder).model_dump_json().replace('"tiny"', '"../../elsewhere"')
    renamed = json.loads(text)
    renamed["files"]["../elsewhere"] = "0"
    BundleManifest.model_validate(renamed).write(folder)
    assert load(config).detect(image) == expected


def test_a_fresh_process_loads_offline_without_the_pipeline(bundled, loaded, tmp_path):
    shutil.copytree(bundled.workspace.bundle, tmp_path / "copy")
    image = paths_of(bundled, "test")[0]
    script = """
import sys, threading, pvit.errors
assert "torch" not in sys.modules
import pickle, torch
torch.load = pickle.load = pickle.loads = None
state = torch.get_rng_state()
bundle = pvit.load("copy", "cpu", "float32")
assert torch.equal(state, torch.get_rng_state())
threading.Thread.start = None
print(bundle.detect(sys.argv[1]).score)
barred = {"zarr", "webdataset", "typer", "dvc", "stages", "stores", "pipeline"} & set(sys.modules)
assert not barred, barred
"""
    done = shell(sys.executable, "-c", script, image, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert float(done.stdout) == close(loaded.detect(image).score)

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image

from pvit.errors import PvitError
from pvit.fitting import heads
from pvit.networks import runner
from stages import open_set
from stages.open_set.protocol import CLASS_COUNTS, published_trials, seeded_trials
from stages.train import loop

QUICK = ["data.calibration_share=0.2", "score.detectors=[energy]", "train.batch_size=32"]
SIDES = ("test", "ood-others")


def test_the_published_splits_are_whole():
    sizes = {"cifar10": (6, 0), "cifar+10": (4, 10), "cifar+50": (4, 50), "tiny-imagenet": (20, 0)}
    for name, size in sizes.items():
        trials = published_trials(name, [f"{n:03}" for n in range(CLASS_COUNTS[name])])
        assert [(len(set(t.known)), len(set(t.outside or ()))) for t in trials] == [size] * 5
    assert published_trials("cifar10", list("abcdefghij"))[0].known == tuple("abcefj")
    with pytest.raises(PvitError, match="needs training images of 10 classes"):
        published_trials("cifar10", list("abc"))


def test_seeded_splits_follow_the_seed():
    first, again, other = (seeded_trials(list("abcdefgh"), 3, 5, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert {len(set(trial.known)) for trial in first} == {3}
    with pytest.raises(PvitError, match="1 unknown"):
        seeded_trials(list("abc"), 3, 5, 0)


def test_no_unknown_class_reaches_any_fit(new_workspace, images, tmp_path, monkeypatch):
    fitted, real = [], heads.fit_head
    monkeypatch.setattr(heads, "fit_head", lambda *given: fitted.append(given[2]) or real(*given))
    shutil.copytree(images / "train", tmp_path / "train")
    config = new_workspace(tmp_path / "w", *QUICK, train=str(tmp_path / "train"), ood=[])
    before = open_set.run(config, known=4, splits=1)
    assert set(fitted) == {4}
    assert before["seeded", "auto", "auto"]["auroc"] > 75
    # Were any fit to see an unknown class's training images, noise in their place would show.
    known = seeded_trials([f"d{n}" for n in range(6)], 4, 1, config.seed)[0].known
    random = np.random.default_rng(0)
    for path in (tmp_path / "train").glob("*/*"):
        if path.parent.name not in known:
            Image.fromarray(random.integers(0, 256, (8, 8), dtype=np.uint8)).save(path)
    shutil.rmtree(config.workspace.work)
    after = open_set.run(config, known=4, splits=1)
    for key, figures in before.items():
        assert after[key] == pytest.approx(figures, abs=0.05)


def test_unlabelled_test_images_are_on_neither_side(new_workspace, images, tmp_path, cli):
    paths = sorted((images / "test").glob("*/*"))
    labels = [path.parent.name if number % 5 else "" for number, path in enumerate(paths)]
    rows = "".join(f"{path},{label}\n" for path, label in zip(paths, labels, strict=True))
    (tmp_path / "test.csv").write_text(f"path,label\n{rows}")
    options = {"test": str(tmp_path / "test.csv"), "ood": []}
    root = new_workspace(tmp_path / "w", *QUICK, "train.epochs=0", **options).workspace.root
    code, _, error = cli(root, "open-set", "--known", 4, "--splits", 1)
    assert code == 0 and "30 test images have no class" in error
    (stores,) = root.glob(".work/open-set/*/artifacts/priors/tiny")
    sizes = [zarr.open_group(stores / f"{name}.zarr")["paths"].shape for name in SIDES]
    assert sizes == [(4 * 20,), (2 * 20,)]


def test_splits_that_share_classes_share_their_work(new_workspace, tmp_path, monkeypatch, cli):
    random = np.random.default_rng(0)
    for name, classes, count in (("train", 10, 40), ("test", 10, 4), ("hundred", 100, 1)):
        for number, image in np.ndindex(classes, count):
            path = tmp_path / name / f"{number:03}" / f"{image}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 40, (8, 8), dtype=np.uint8)
            pixels.flat[number % 64] = 255
            Image.fromarray(pixels).save(path)
    paths = {name: str(tmp_path / name) for name in ("train", "test")}
    rows = "".join(f"{number:03}/0.png,{number:03}\n" for number in range(100))
    (tmp_path / "hundred.csv").write_text(f"path,label\n{rows}")
    monkeypatch.chdir(tmp_path)
    listed = ["cifar100=hundred.csv"]
    config = new_workspace(tmp_path / "w", *QUICK, "data.root=hundred", ood=listed, **paths)
    assert config.data.root == "../hundred"
    trained, frozen, real_train, real_run = [], [], loop.train, runner.run_batch
    monkeypatch.setattr(loop, "train", lambda *given: trained.append(1) or real_train(*given))

    def counting(group, pixels, logits):
        frozen.extend(next(iter(pixels.values())) if "tiny" in group.networks else [])
        return real_run(group, pixels, logits)

    monkeypatch.setattr(runner, "run_batch", counting)
    for _ in range(2):
        code, out, _ = cli(config.workspace.root, "open-set", "cifar+10", "cifar+50")
        assert code == 0 and "OSCR" in out
        assert (len(trained), len(frozen)) == (1, 540)

    def read(name):
        with Path("results/open-set", name).open() as stream:
            return [row for row in csv.DictReader(stream) if row["detector"] == "auto"]

    values = [float(row["auroc"]) for row in read("cifar+10-splits.csv")]
    summary = read("cifar+10.csv")[0]
    assert len(values) == 5 and len(set(values)) > 1
    expected = pytest.approx([np.mean(values), np.std(values)], abs=0.001)
    assert [float(summary["auroc"]), float(summary["auroc_std"])] == expected
    assert float(summary["oscr"]) <= min(float(summary["auroc"]), float(summary["accuracy"]))

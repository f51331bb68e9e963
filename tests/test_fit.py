"""`pvit.fit` makes a bundle from a folder, a list, an array or a Dataset, with frozen priors."""

import shutil

import numpy as np
import pytest
import torch
from bundles import close, contents, load, scores_of
from conftest import run_stages
from PIL import Image
from test_copies import write_scenes
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import pvit
from stages import bundle


@pytest.fixture(scope="module")
def fit(tiny_prior):
    def run(*arguments, **options):
        small = {"priors": tiny_prior, "image_size": 32, "device": "cpu", "precision": "float32"}
        return pvit.fit(*arguments, **small | options)

    return run


@pytest.fixture(scope="module")
def fitted(fit, images):
    return fit(images / "train")


def share_flagged(detector, images):
    return np.mean([each.verdict == "unknown" for each in detector.detect(images)])


def listed(folder):
    paths = sorted(folder.glob("*/*"))
    return paths, [path.parent.name for path in paths]


@pytest.mark.parametrize("kind", ["digits", "frames"])
def test_the_pipeline_gives_the_same_verdicts(fit, new_workspace, images, tmp_path, kind):
    train, new = images / "train", [*(images / "test").glob("*/*"), *(images / "digits").iterdir()]
    if kind == "frames":
        write_scenes(train := tmp_path / "train", range(80), frames=2)
        shutil.copy(train / "a/0-0.jpg", train / "a/again.jpg")
        write_scenes(tmp_path / "new", range(70, 110))
        new = listed(tmp_path / "new")[0]
    config = new_workspace(tmp_path / "w", "train.epochs=0", train=str(train), test=None, ood=[])
    run_stages(config)
    bundle.run(config)
    ours, theirs = fit(train), load(config)
    assert ours.manifest.choice.formula == theirs.manifest.choice.formula
    assert ours.manifest.test == theirs.manifest.test
    assert ours.manifest.threshold == theirs.manifest.threshold
    got, expected = ours.detect(new), theirs.detect(new)
    assert [(r.verdict, r.class_name) for r in got] == [(r.verdict, r.class_name) for r in expected]
    assert scores_of(got) == close(scores_of(expected))
    assert [r.confidence for r in got] == close([r.confidence for r in expected])


def test_it_writes_no_file_and_leaves_the_callers_random_numbers(
    fit, images, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state()
    detector = fit(str(images / "train"))
    assert not list(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), before)
    assert share_flagged(detector, images / "test") < 0.12
    assert share_flagged(detector, images / "noise") == 1


def test_a_saved_bundle_serves_python_and_the_commands(fitted, images, tmp_path, cli):
    fitted.save(tmp_path / "detector")
    loaded = pvit.load(tmp_path / "detector", "cpu", "float32")
    assert loaded.detect(images / "digits") == fitted.detect(images / "digits")
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "detector")
    code, _, err = cli(tmp_path, "detect", "detector", images / "noise", "--html", "page.html")
    assert (code, "40 unknown" in err) == (0, True)


def test_save_replaces_only_a_bundle(fitted, images, tmp_path):
    for _ in range(2):
        fitted.save(tmp_path / "detector")
    (tmp_path / "detector/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for target in (tmp_path / "detector", tmp_path / "detector/notes.txt", tmp_path):
        with pytest.raises(pvit.PvitError, match="is not replaced"):
            fitted.save(target)
    with pytest.raises(pvit.PvitError, match="is no folder"):
        fitted.save(tmp_path / "detector/notes.txt/inner")
    assert contents(tmp_path) == before


def test_paths_with_labels_give_the_folders_bundle(fit, fitted, images):
    paths, labels = listed(images / "train")
    numbers = torch.tensor([int(label[1]) for label in labels])
    for detector in (
        fit(np.array(paths[::-1]), np.array(labels[::-1])),
        fit(paths, numbers, classes=sorted(set(labels))),
    ):
        assert detector.detect(images / "digits") == fitted.detect(images / "digits")


def test_pixels_in_any_form_give_one_bundle(fit, images):
    paths, labels = listed(images / "train")
    pictures, names = [Image.open(path) for path in paths], sorted(set(labels))
    arrays, numbers = np.stack(pictures), torch.tensor([names.index(each) for each in labels])
    augmenting = ImageFolder(images / "train", transforms.RandomResizedCrop(5))
    forms = [
        fit(pictures, labels),
        fit(arrays, labels),
        fit(TensorDataset(torch.tensor(arrays)[:, None], numbers), classes=names),
        fit(Subset(augmenting, range(480))),
    ]
    assert isinstance(augmenting.transform, transforms.RandomResizedCrop)
    for detector in forms:
        assert detector.classes == names
        assert detector.detect(images / "digits") == forms[0].detect(images / "digits")


def test_a_flat_folder_is_one_class(fit, images):
    detector = fit(images / "train/d0")
    assert detector.classes == ["known"]
    assert share_flagged(detector, images / "test/d0") < 0.2
    assert share_flagged(detector, images / "test/d1") > 0.9


def test_groups_count_once_and_calibration_images_set_the_threshold(fit, images):
    paths, labels = listed(images / "train")
    grouped = fit(paths, labels, groups=np.arange(480) // 4)
    assert len(grouped.calibration) + grouped.manifest.test.images == 120
    unseen = listed(images / "test")[0]
    detector = fit(paths, labels, calibration=[*unseen, *unseen[:9], *paths[:20]])
    assert detector.calibration.tolist() == close(sorted(scores_of(detector.detect(unseen))))


def test_a_named_detector_and_another_rate(fit, images):
    options = {"detector": "energy", "false_alarm_rate": 0.3, "find_copies": False}
    detectors = [fit(images / "train", seed=seed, **options) for seed in range(8)]
    assert detectors[0].manifest.choice.formula == "tiny/energy"
    shares = [share_flagged(detector, images / "test") for detector in detectors]
    assert np.mean(shares) == pytest.approx(0.3, abs=0.07), shares


def test_a_few_bad_images_are_left_out_and_named(fit, fitted, images, tmp_path, caplog):
    train = shutil.copytree(images / "train", tmp_path / "train")
    (train / "d0/empty.png").touch()
    shutil.copy(next((images / "noise").iterdir()), train)
    assert fit(train).calibration.tolist() == close(fitted.calibration.tolist())
    assert "2 of 482 images cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda root, paths: ((root / "typo",), {}), "is no folder"),
        (lambda root, paths: ((root,), {}), "splits, not classes"),
        (lambda root, paths: (([],), {}), "no images"),
        (lambda root, paths: ((paths, [0, 1]), {}), "480 images and 2 labels"),
        (lambda root, paths: ((paths, np.eye(480)), {}), "one name or whole number"),
        (lambda root, paths: ((paths, ["cat", "Cat"] * 240), {}), "two spellings"),
        (lambda root, paths: ((paths[:12],), {}), "add at least 10 different"),
        (lambda root, paths: ((torch.rand(50, 3, 8, 8),), {}), "must be uint8"),
        (lambda root, paths: ((paths,), {"calibration": paths}), "no copy among `images`"),
        (lambda root, paths: ((paths,), {"false_alarm_rate": 5}), "between 0 and 1"),
        (lambda root, paths: ((paths,), {"transform": print}), "serves your `model`"),
        (lambda root, paths: ((paths,), {"detector": dict}), "is text"),
        (lambda root, paths: ((paths,), {"detector": "kn"}), "Did you mean 'knn'"),
    ],
)
def test_bad_input_is_named(fit, images, make, fault):
    arguments, options = make(images, listed(images / "train")[0])
    with pytest.raises(pvit.PvitError, match=fault):
        fit(*arguments, **options)


@pytest.fixture
def without_d0(images, tmp_path):
    return shutil.copytree(images / "test", tmp_path / "some", ignore=lambda *_: ["d0"])


def test_each_dataset_names_its_own_labels(fit, images, without_d0):
    joined = fit(ConcatDataset([ImageFolder(images / "train"), ImageFolder(without_d0)]))
    paths, labels = (
        a + b for a, b in zip(listed(images / "train"), listed(without_d0), strict=True)
    )
    expected = fit([Image.open(path) for path in paths], labels)
    assert joined.detect(images / "digits") == expected.detect(images / "digits")


def test_a_sampler_a_target_transform_and_a_mapping_of_classes(fit, images):
    folder, later = ImageFolder(images / "train"), range(320, 480)
    assert fit(DataLoader(folder, sampler=SubsetRandomSampler(later))).classes == ["d4", "d5"]
    renumbered = Subset(ImageFolder(images / "train", target_transform=lambda n: n - 4), later)
    assert fit(renumbered).classes == ["0", "1"]
    for classes in ({0: "four", 1: "five"}, {"five": 1, "four": 0}):
        assert fit(renumbered, classes=classes).detect(folder[330][0]).class_name == "four"


def test_a_generator_may_reuse_its_buffer(fit, images):
    def frames(buffer):
        for path in listed(images / "train")[0]:
            buffer[:] = Image.open(path)
            yield buffer

    assert len(fit(frames(np.empty((8, 8), np.uint8))).calibration) == 432


def test_a_dataset_that_needs_its_transform_is_refused(fit, images):
    class Own(ImageFolder):
        def __getitem__(self, row):
            return super().__getitem__(row)[0].float(), 0

    with pytest.raises(pvit.PvitError, match="once its `transform` is set aside"):
        fit(Own(images / "train", transforms.ToTensor()))

"""Stage one: what the stores hold, when they are stale, and whose head is used."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import zarr
from conftest import changed, run_stages
from PIL import Image
from safetensors.torch import load_file, save_file

from pvit.errors import PvitError
from pvit.fitting.heads import Sample, collect, fit_head
from pvit.networks import runner
from stages import bundle, pack, priors, score, train
from stages.common import inference
from stages.common.catalog import Catalog

CLASSES = [f"d{digit}" for digit in range(6)]
NEAREST_MEAN = """
from pathlib import Path
import torch
from torch import nn

def make():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 6))
    model.load_state_dict(torch.load(Path(__file__).with_name("state.pt")))
    return model
"""
MEMORISER = """
from pathlib import Path
import torch
from torch import nn

class Likeness(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.register_buffer("seen", seen)

    def forward(self, pixels):
        return torch.exp(-torch.cdist(pixels.flatten(1), self.seen).square() / 2)

def make():
    seen, labels = torch.load(Path(__file__).with_name("seen.pt"))
    head = nn.Linear(len(seen), 6)
    head.weight.data, head.bias.data = torch.eye(6)[:, labels], torch.zeros(6)
    return nn.Sequential(Likeness(seen), head)
"""
POISON = """
class Poison(nn.Module):
    def forward(self, x):  # Divides by zero where an image has a black pixel
        return x / (x.flatten(1).amin(1) != 0)[:, None, None, None]
"""


@pytest.fixture
def seen(monkeypatch):
    """The sizes of the batches that go through any network."""
    sizes, real = [], runner.run_batch

    def counting(group, pixels, logits):
        sizes.append(len(next(iter(pixels.values()))))
        return real(group, pixels, logits)

    monkeypatch.setattr(runner, "run_batch", counting)
    return sizes


def test_each_stored_row_belongs_to_its_image(new_workspace, tmp_path):
    config = new_workspace(tmp_path, "runtime.workers=3", "runtime.batch_size=7")
    run_stages(config, "priors")
    model = timm.create_model("test_vit", num_classes=0, img_size=32).eval()
    model.load_state_dict(load_file(config.priors["tiny"].weights))
    settings = timm.data.resolve_model_data_config(model) | {
        "input_size": (3, 32, 32),
        "crop_pct": 1,
    }
    transform = timm.data.create_transform(**settings)
    head = load_file(tmp_path / "artifacts/priors/tiny/network/weights.safetensors")
    everything = []
    for split in config.splits:
        store = zarr.open_group(tmp_path / f"artifacts/priors/tiny/{split}.zarr", mode="r")
        assert sorted(store) == ["features", "labels", "logits", "paths"]
        assert store["features"].chunks == (64, 64)
        paths = store["paths"][:].tolist()
        with torch.no_grad():
            features = model(torch.stack([transform(Image.open(p).convert("RGB")) for p in paths]))
        distances = torch.cdist(torch.tensor(store["features"][:]), features)
        assert distances.argmin(1).tolist() == list(range(len(paths)))
        logits = store["features"][:] @ head["weight"].numpy().T + head["bias"].numpy()
        np.testing.assert_allclose(store["logits"][:], logits, atol=1e-3)
        names = [[*CLASSES, "ood"][label] for label in store["labels"][:]]
        assert names == ["ood" if "ood" in split else path.split("/")[-2] for path in paths]
        everything += paths
    assert len(set(everything)) == len(everything) == 480 + 150 + 100 + 40


def test_an_interrupted_run_resumes_and_no_image_is_seen_twice(
    new_workspace, scored, tmp_path, seen, monkeypatch
):
    config, real = new_workspace(tmp_path), inference.Inference._keep
    pack.run(config)

    def keep_then_stop(*arguments):
        real(*arguments)
        if len(seen) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(inference.Inference, "_keep", keep_then_stop)
    with pytest.raises(KeyboardInterrupt):
        priors.run(config)
    with pytest.raises(PvitError, match=r"incomplete\. Run `pipeline precompute-priors`"):
        train.run(config)
    priors.run(config)
    assert sum(seen) == 770
    ours, theirs = (Catalog(each).store("tiny", "train").manifest for each in (config, scored))
    assert ours == theirs


def test_a_new_ood_set_costs_only_its_own_images(workspace, images, seen):
    before = (workspace.workspace.priors / "for-training.json").read_bytes()
    run_stages(changed(workspace, f"data.ood.zeros={images / 'test/d0'}"))
    assert seen == [25]  # PViT. The prior has seen these images in `test`.
    assert (workspace.workspace.priors / "for-training.json").read_bytes() == before
    run_stages(workspace)
    assert not list(workspace.workspace.artifacts.rglob("*zeros*"))


@pytest.mark.parametrize(
    "setting",
    [
        "priors.tiny.crop=0.5",
        "priors.tiny.mean=[0,0,0]",
        "image_size=48",
        "priors.tiny.frame=pad",
        "priors.tiny.interpolation=box",
    ],
)
@pytest.mark.parametrize("stage", [train, score])
def test_other_preprocessing_makes_the_stores_stale(scored, setting, stage):
    with pytest.raises(PvitError, match=r"stale.*Run `pipeline precompute-priors`"):
        stage.run(changed(scored, setting))


def test_other_weights_in_the_same_file_make_the_stores_stale(
    new_workspace, scored, tmp_path, seen
):
    weights = shutil.copy(scored.priors["tiny"].weights, tmp_path)
    config = new_workspace(tmp_path / "w", "train.epochs=0", priors=[f"tiny=test_vit@{weights}"])
    run_stages(config, "priors")
    save_file({name: 2 * value for name, value in load_file(weights).items()}, weights)
    with pytest.raises(PvitError, match=r"has changed\. Run `pipeline precompute-priors`"):
        score.run(config)
    priors.run(config)
    assert sum(seen) == 2 * 770


def test_the_device_and_workers_make_nothing_stale(workspace, seen):
    run_stages(changed(workspace, "runtime.workers=5", "runtime.precision=bfloat16"))
    assert not seen


def test_several_priors_share_one_decoding(new_workspace, tiny_prior, tmp_path, monkeypatch):
    from pvit import preprocessing

    decoded, real = [], preprocessing.decode
    monkeypatch.setattr(preprocessing, "decode", lambda *given: decoded.append(1) or real(*given))
    two = [tiny_prior, tiny_prior.replace("tiny=", "cropped=")]
    config = new_workspace(tmp_path, "priors.cropped.crop=0.7", "train.epochs=0", priors=two)
    scores = run_stages(config)
    assert len(decoded) == 770
    assert scores.accuracy["tiny"] != scores.accuracy["cropped"]
    assert min(scores.accuracy.values()) > 60


def test_labels_follow_names_when_test_lacks_classes(new_workspace, images, tmp_path):
    shutil.copytree(images / "test/d4", tmp_path / "test/d4")
    config = new_workspace(tmp_path / "w", test=str(tmp_path / "test"), ood=[])
    run_stages(config, "priors")
    assert Catalog(config).store("tiny", "test").column("labels").tolist() == [4] * 25


@pytest.fixture
def own(images, new_workspace, tmp_path):
    """A workspace for a user's own nearest-mean classifier, whose rows are in `order`."""

    def make(order, *overrides, **options):
        folders = [images / "train" / CLASSES[number] for number in order]
        pixels = [[np.array(Image.open(path)) for path in folder.iterdir()] for folder in folders]
        means = torch.tensor(np.mean(pixels, axis=1)).float().flatten(1).repeat(1, 3) / 255
        torch.save({"1.weight": means, "1.bias": -means.square().sum(1) / 2}, tmp_path / "state.pt")
        (tmp_path / "mine.py").write_text(NEAREST_MEAN)
        style = ["size=8", "crop=1", "mean=[0,0,0]", "std=[1,1,1]"]
        settings = ["train.epochs=0", *(f"priors.mine.{each}" for each in style), *overrides]
        prior = f"mine=factory/{tmp_path / 'mine.py'}:make"
        return new_workspace(tmp_path / "w", *settings, priors=[prior], **options), means

    return make


def test_an_own_head_is_kept_in_its_stated_order(own, tmp_path):
    (tmp_path / "classes.txt").write_bytes(
        "\ufeffd5\r\nd4 \r\nd3\r\nd2\r\nd1\r\nd0\r\n\r\n".encode()
    )
    config, means = own([5, 4, 3, 2, 1, 0], f"priors.mine.classes={tmp_path / 'classes.txt'}")
    assert run_stages(config).accuracy["mine"] > 85
    assert torch.equal(Catalog(config).network("mine").head.weight, means)


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 5, 0], [1, 0, 2, 3, 4, 5]])
def test_an_own_head_in_the_wrong_order_is_refused_with_the_right_one(own, order):
    config, _ = own(order)
    with pytest.raises(PvitError, match="another order") as refusal:
        run_stages(config)
    stated = str(refusal.value).partition("set priors.mine.classes to ")[2]
    assert json.loads(stated) == [CLASSES[number] for number in order]
    assert run_stages(changed(config, f"priors.mine.classes={stated}")).accuracy["mine"] > 85


def test_an_own_head_near_chance_is_refused(own):
    with pytest.raises(PvitError, match="near chance"):
        run_stages(own([0] * 6)[0])


def test_the_assumed_preprocessing_is_printed(own, cli):
    config, _ = own(range(6), "priors.mine.frame=squash", "priors.mine.interpolation=box", ood=[])
    pack.run(config)
    code, _, err = cli(config.workspace.root, "precompute-priors")
    assert code == 0, err
    assert "mine is given images as: squashed to 8 px, box, mean [0.0, 0.0, 0.0]" in err


def test_a_factory_that_loads_other_weights_is_noticed(own, tmp_path):
    config, _ = own(range(6))
    run_stages(config, "priors")
    before = Catalog(config).store("mine", "test").column("logits")
    state = torch.load(tmp_path / "state.pt")
    torch.save({name: 2 * value for name, value in state.items()}, tmp_path / "state.pt")
    priors.run(config)
    np.testing.assert_allclose(Catalog(config).store("mine", "test").column("logits"), 2 * before)


def test_a_factory_whose_code_changes_is_run_again(own, tmp_path):
    config, _ = own(range(6))
    run_stages(config, "priors")
    before = Catalog(config).store("mine", "test").column("features")
    clipped = NEAREST_MEAN.replace(
        "return model", "return nn.Sequential(nn.Hardtanh(0, 0.9), *model)"
    )
    (tmp_path / "mine.py").write_text(clipped.replace("*model", "model"))
    priors.run(config)
    after = Catalog(config).store("mine", "test").column("features")
    np.testing.assert_allclose(after, before.clip(0, 0.9))


def test_a_classifier_that_knows_the_classes_is_not_judged_by_holding_them_out(own):
    assert "none is new to it" in run_stages(own(range(6))[0]).choice.reason


@pytest.mark.parametrize("own_head", ["true", "false"])
def test_a_users_classifier_without_test_images_is_refused_at_once(own, own_head, cli):
    config, _ = own(range(6), f"priors.mine.own_head={own_head}", test=None)
    pack.run(config)
    code, _, err = cli(config.workspace.root, "precompute-priors")
    assert code == 1
    assert "at least 38 different images that it was not trained on" in err
    assert not config.workspace.parts.exists()
    run_stages(allowed := changed(config, "data.new_to_priors=true"))
    assert bundle.run(allowed).threshold.split == "calibration"


@pytest.fixture
def memoriser(own, images, tmp_path):
    """A workspace for a classifier that has learnt every training image by heart."""

    def make(*overrides, **options):
        config, _ = own(range(6), *overrides, **options)
        paths = sorted(images.glob("train/*/*"))
        seen = torch.tensor(np.array([Image.open(path) for path in paths])).flatten(1) / 255
        torch.save((seen.repeat(1, 3), torch.arange(480) // 80), tmp_path / "seen.pt")
        (tmp_path / "mine.py").write_text(MEMORISER)
        run_stages(config)
        return config

    return make


def test_the_false_alarm_rate_holds_for_a_classifier_trained_on_the_images(memoriser):
    config = memoriser("bundle.detector=mine/maxlogit")
    known, new = (
        Catalog(config).store("mine", split).column("logits").max(axis=1)
        for split in ("calibration", "test")
    )
    assert (new < np.quantile(known, 0.05)).mean() > 0.2
    manifest = bundle.run(config)
    assert (manifest.calibration_images, manifest.test.images) == (75, 75)
    assert manifest.test.alarms <= 8


def test_training_images_among_the_test_images_set_no_threshold(memoriser, images, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(images / split, tmp_path / "all", dirs_exist_ok=True)
    manifest = bundle.run(memoriser("bundle.detector=mine/maxlogit", test=str(tmp_path / "all")))
    assert (manifest.calibration_images, manifest.test.images) == (75, 75)


def test_too_few_unseen_images_for_such_a_classifier_are_refused(memoriser):
    config = memoriser("bundle.detector=mine/maxlogit", "data.calibration_share=0.5")
    with pytest.raises(PvitError, match="at least 398 different images that it was not trained on"):
        bundle.run(changed(config, "bundle.false_alarm_rate=0.005"))


def test_a_classifier_that_favours_no_images_is_calibrated_as_any_other(own):
    config, _ = own(range(6))
    run_stages(config)
    manifest = bundle.run(config)
    assert (manifest.calibration_images, manifest.test.images) == (48, 150)


def test_without_training_images_the_own_head_is_evaluated(own):
    scores = run_stages(own(range(6), train=None)[0])
    assert scores.detectors == {"mine": ["msp", "maxlogit", "energy", "gen"]}
    assert scores.accuracy["mine"] > 85


def test_without_training_images_a_headless_prior_is_refused(new_workspace, tmp_path):
    with pytest.raises(PvitError, match="no head for these classes"):
        run_stages(new_workspace(tmp_path, train=None))


@pytest.mark.parametrize("wanted", [["n02086240", "n02087394"], [str(n) for n in range(1000)]])
def test_a_stock_head_is_matched_by_name_and_never_by_count(wanted, scored):
    from pvit.networks.priors import load_prior
    from stages.priors.own_head import adopt_own_head

    network = load_prior("timm/resnet18.a1_in1k", size=32)
    stock = network.head.weight
    assert bool(adopt_own_head(scored, "tiny", network, wanted)) == (len(wanted) == 2)
    assert torch.equal(network.head.weight, stock[[155, 159]] if len(wanted) == 2 else stock)


def test_nan_from_a_network_names_the_image(own, tmp_path):
    config, _ = own(range(6))
    source = NEAREST_MEAN.replace("return model", "return nn.Sequential(Poison(), *model)")
    (tmp_path / "mine.py").write_text(source + POISON)
    with pytest.raises(PvitError, match=r"NaN or infinity for .*train/d\d/\d+\.png"):
        run_stages(config)


@pytest.mark.parametrize("classes", [2, 5])
def test_a_fitted_head_ignores_the_features_scale(classes):
    random = np.random.default_rng(0)
    labels = np.arange(300) % classes
    features = (3 * np.eye(8)[labels] + random.normal(size=(300, 8))).astype(np.float32)
    logits = []
    for scaled in (features, 1000 * features + 50):
        sample = Sample(scaled, labels)
        head = fit_head(sample.take(np.arange(200)), sample.take(np.arange(200, 300)), classes)
        logits.append(head(torch.tensor(scaled)))
    torch.testing.assert_close(*logits, atol=0.02, rtol=0)
    assert (logits[0].argmax(1).numpy() == labels)[200:].mean() > 0.8


@pytest.mark.parametrize("classes", [5, 600])
def test_a_fitted_head_reaches_scikit_learns_optimum(classes, monkeypatch):
    from sklearn.linear_model import LogisticRegression

    random, labels = np.random.default_rng(0), np.arange(1800) % classes
    rows = random.normal(size=(classes, 12))[labels] + 0.3 * random.normal(size=(1800, 12))
    rows = rows * np.geomspace(1, 0.1, 12)
    rows = ((rows - rows.mean(0)) / (rows - rows.mean(0)).std()).astype(np.float32)
    monkeypatch.setattr("pvit.fitting.heads.C_VALUES", (3.0,))
    ours = fit_head(Sample(rows, labels), Sample(rows, labels), classes)(torch.tensor(rows))
    exact = (
        LogisticRegression(alpha=1 / 3, tol=1e-6, max_iter=1000)
        .fit(rows, labels)
        .predict_proba(rows)
    )
    assert np.abs(ours.softmax(1).numpy() - exact).sum(1).mean() < 0.03


def test_the_heads_sample_is_bounded_and_keeps_rare_classes():
    labels = np.array([0] * 500 + [1, -1, 1])
    chunks = [
        {"features": part[:, None], "labels": labels[part]}
        for part in np.array_split(np.arange(503), 7)
    ]
    assert collect(chunks, 2, max_rows=200).features[:, 0].tolist() == [*range(100), 500, 502]

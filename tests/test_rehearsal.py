"""Held-out classes choose the priors, the training and the weights, and say what to expect."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import changed, run_stages
from safetensors.torch import load_file, save_file

import pvit
from pvit import effort
from pvit.detectors import Unsuitable, create
from pvit.errors import PvitError
from pvit.fitting import features, weights
from pvit.fitting.folds import make_folds
from pvit.fitting.rehearsal import FoldScores, play_frozen
from pvit.fitting.selection import select
from pvit.hardware import Hardware
from pvit.outputs import Outputs
from stages import bundle, priors, report, train
from stages.common.catalog import Catalog
from stages.common.rows import open_rows
from stages.train import levels, tokens
from stages.train.learner import Learner
from stages.train.rehearse import Rehearsal
from stages.train.schedule import DEEP, LIGHT, plan
from stages.train.start import Start

LABELS = np.arange(360) % 6


def clusters(spread, seed=0, labels=LABELS):
    noise = np.random.default_rng(seed).normal(size=(len(labels), 12))
    return torch.tensor(spread * np.eye(12)[labels] + noise, dtype=torch.float32)


def test_kernel_ridge_keeps_every_class_of_sorted_rows_and_refuses_too_many(monkeypatch):
    monkeypatch.setattr("pvit.detectors.statistics.Landmarks.ROWS", 120)
    labels = np.sort(LABELS)
    rows = Outputs(torch.zeros(360, 6), clusters(6, labels=labels), labels=labels)
    detector = create("kernel-ridge").fit(rows)
    assert len(detector.landmarks) == 120
    assert detector.score(rows)[-60:].mean() > 0.8
    with pytest.raises(Unsuitable, match="at most 12 classes"):
        create("kernel-ridge").fit(Outputs(torch.zeros(360, 13), rows.features, labels=labels))


@pytest.mark.parametrize(("classes", "held"), [(3, []), (5, [2, 2, 1]), (10, [4, 3]), (30, [10])])
def test_a_fold_fits_on_no_image_of_its_held_out_classes(classes, held):
    labels, val = np.arange(900) % classes, np.arange(90) % classes
    folds = make_folds(labels, val, seed=0)
    unknown = [set(labels[fold.unknown]) for fold in folds]
    assert [len(each) for each in unknown] == held
    assert len(set().union(*unknown)) == sum(held)
    for fold, own in zip(folds, unknown, strict=True):
        assert set(labels[fold.fit]) == set(val[fold.known]) == set(range(classes)) - own


def scores_with(shift, far=-9.0, seed=0):
    random = np.random.default_rng(seed)
    return [FoldScores(random.normal(size=400), random.normal(shift, size=400), np.full(8, far))]


def test_weight_goes_to_the_score_that_separates_and_a_useless_network_is_dropped():
    scores = {
        "good": {"vim": scores_with(-1, seed=1), "nci": scores_with(-3, seed=2)},
        "blind": {"vim": scores_with(0, seed=3)},
    }
    found = weights.refine(scores, {("good", "vim"): 1.0, ("blind", "vim"): 1.0})
    assert set(found) == {("good", "vim"), ("good", "nci")}
    assert found["good", "nci"] > found["good", "vim"]


@pytest.mark.parametrize(("far", "taken"), [(-9.0, True), (90.0, False)])
def test_a_score_that_lets_far_images_through_gets_no_weight(far, taken):
    scores = {"net": {"vim": scores_with(-1.5, seed=1), "energy": scores_with(-1.5, far, seed=2)}}
    assert (("net", "energy") in weights.refine(scores, {("net", "vim"): 1.0})) == taken


def test_the_expected_catch_is_the_mean_and_the_spread_of_the_classes():
    known, unknown = np.arange(1, 100) / 100, np.array([0, 0, 0, 0, 0, 0.08, 0.08, 0.9])
    fold = FoldScores(known, unknown, np.empty(0))
    expected = weights.expect([fold], [np.repeat([3, 7], 4)])
    assert expected.at(0.05) == pytest.approx((0.625, 0.325, 0.925))
    assert expected.at(0.1)[0] == pytest.approx(0.875)
    assert "about 62% of the images" in expected.sentence(0.05)
    assert "62% of a new class. Expect less" in expected.sentence(0.05, same_source=False)


def test_four_known_images_promise_little_at_a_rate_of_five_percent():
    fold = FoldScores(np.arange(4.0), np.full(6, -1.0), np.empty(0))
    expected = weights.expect([fold], [np.zeros(6)])
    assert [expected.at(rate)[0] for rate in (0.05, 0.2)] == pytest.approx([0.25, 1])


def test_only_a_prior_that_helps_is_selected():
    labels = {"train": LABELS[:240], "val": LABELS[240:]}
    spreads = {"first": 2, "blind": 0, "sharp": 5}
    given = {
        name: dict(zip(labels, clusters(spread, seed).split([240, 120]), strict=True))
        for seed, (name, spread) in enumerate(spreads.items())
    }
    selected = select(given, labels, ["first"], seed=0)
    assert (selected.priors, selected.best) == (["first", "sharp"], "sharp")
    assert "blind does not help" in selected.reason


@pytest.fixture(scope="module")
def blind_prior(tiny_prior, tmp_path_factory):
    """The weights of a prior that hardly sees the image."""
    state = load_file(tiny_prior.partition("@")[2])
    state["patch_embed.proj.weight"][:, :, 1:] = 0
    state["patch_embed.proj.weight"][:, :, :, 1:] = 0
    save_file(state, path := tmp_path_factory.mktemp("blind") / "blind.safetensors")
    return path


@pytest.fixture(scope="module")
def rehearsed(new_workspace, tiny_prior, blind_prior, tmp_path_factory):
    """The first prior is poor. Of the optional ones, one is good and one is out of reach."""
    settings = [
        "effort=medium",
        "data.calibration_share=0.1",
        "score.detectors=[energy]",
        "priors.tiny.try_at=medium",
        "priors.absent={model: timm/no_such_model, try_at: high}",
    ]
    given = [f"blind=timm/test_vit@{blind_prior}", tiny_prior]
    config = new_workspace(tmp_path_factory.mktemp("rehearsed") / "w", *settings, priors=given)
    run_stages(config)
    return config


def test_the_best_prior_guides_a_pvit_that_starts_from_the_first(rehearsed):
    catalog = Catalog(rehearsed)
    assert (catalog.priors, catalog.guide, catalog.trunk) == (["blind", "tiny"], "tiny", "blind")
    pvit_body, trunk = (catalog.network(name).body for name in ("pvit", "blind"))
    assert pvit_body.common_blocks(trunk) == 3
    assert catalog.manifest("pvit").spec.prior == "tiny"


def test_the_bundle_the_report_and_the_metrics_say_what_to_expect(rehearsed, tmp_path, cli):
    root = shutil.copytree(rehearsed.workspace.root, tmp_path / "w")
    config = rehearsed.at(root)
    manifest = bundle.run(config)
    expected, sentence = manifest.choice.expected, manifest.expectation
    assert f"{expected.mean[2]:.0%}" in sentence
    assert sentence in repr(pvit.load(config.workspace.bundle))
    assert sentence in report.run(config).read_text(encoding="utf-8")
    assert sentence in cli(root, "bundle")[1]
    headline = json.loads((root / "results/metrics.json").read_text())["expected_catch"]
    assert headline["rate"] == pytest.approx(100 * expected.mean[2], abs=0.06)
    assert not list(config.workspace.bundle.rglob("rehearsal*"))


def test_a_prior_that_loses_runs_only_on_the_sample(
    new_workspace, tiny_prior, blind_prior, tmp_path, monkeypatch
):
    monkeypatch.setattr("stages.priors.selection.sample_sizes", lambda _: {"train": 128, "val": 48})
    given = [tiny_prior, f"blind=timm/test_vit@{blind_prior}"]
    config = new_workspace(tmp_path, "effort=medium", "priors.blind.try_at=medium", priors=given)
    run_stages(config, "priors")
    assert Catalog(config).networks == ["tiny", "pvit"]
    assert not (config.workspace.priors / "blind").exists()
    assert len(list(config.workspace.parts.glob("priors/*/*"))) == 3  # Two shards, and one
    with pytest.raises(PvitError, match="blind was not selected"):
        priors.run(config, ["blind"])
    named = changed(config, "bundle.detector=blind/knn")
    priors.run(named)
    assert Catalog(named).priors == ["tiny", "blind"]


def test_naming_a_selected_prior_outdates_nothing(rehearsed):
    assert Catalog(changed(rehearsed, "bundle.detector=tiny/knn")).has_store("pvit", "test")


def test_a_prior_that_cannot_be_loaded_names_the_way_out(rehearsed, tmp_path):
    root = shutil.copytree(rehearsed.workspace.root, tmp_path / "w")
    with pytest.raises(PvitError, match="set `effort` to low"):
        priors.run(changed(rehearsed.at(root), "effort=high"))


def test_a_gpu_gets_the_stronger_default():
    assert [effort.level_of("auto", kind) for kind in ("cpu", "cuda")] == ["medium", "high"]
    with pytest.raises(PvitError, match="not 'most'"):
        effort.level_of("most", "cpu")


def test_fit_takes_the_optional_prior_that_helps(images, tiny_prior, blind_prior, monkeypatch):
    real, good = features.load_prior, tiny_prior.partition("@")[2]

    def load(model, weights=None, size=None):
        assert "large" not in model
        return real("timm/test_vit", good if "base" in model else blind_prior, size)

    monkeypatch.setattr(features, "load_prior", load)
    monkeypatch.setattr(features, "sample_sizes", lambda _: {"train": 200, "val": 48})
    options = {"image_size": 32, "device": "cpu", "precision": "float32", "find_copies": False}
    fitted = pvit.fit(images / "train", **options)
    assert "dinov2-b" in fitted.manifest.networks and "vit-s-21k" not in fitted.manifest.networks
    results = fitted.detect(images / "test")
    assert (
        np.mean([f"/{each.class_name}/" in each.path.replace("\\", "/") for each in results]) > 0.8
    )
    assert pvit.fit(images / "train", effort="low", **options).manifest.networks == ["dinov2-s"]


def test_a_rehearsal_trains_on_no_held_out_image(rehearsed, monkeypatch):
    catalog, seen, real = Catalog(rehearsed), [], Learner.step

    def step(learner, number, batch):
        assert batch.prior_logits.shape[1] == 4
        seen.extend(batch.keys.tolist())
        return real(learner, number, batch)

    monkeypatch.setattr(Learner, "step", step)
    rehearsal = Rehearsal(Start(catalog, "pvit", Hardware.choose("cpu", "float32")), seed=0)
    played, fold = rehearsal.play(0, LIGHT), rehearsal.folds[0]
    assert set(catalog.split("train").labels(rehearsal.classes)[seen]) == set(fold.kept)
    assert (len(played.known), len(played.unknown)) == (len(fold.known), len(fold.unknown))
    assert len(played.far) == 12


def test_an_own_head_only_loses_the_held_out_rows(rehearsed):
    rows = open_rows(Catalog(rehearsed), ["train", "val"], ["tiny"])
    (fold, *_), own = (
        make_folds(*(s.labels for s in rows.splits.values()), 0),
        rows.networks["tiny"],
    )
    (played,) = play_frozen(own._replace(own_head=True), [fold], rows.classes)
    assert torch.equal(played.head.weight, own.head.weight[fold.kept])


@pytest.mark.parametrize(
    ("level", "light", "deep", "chosen", "deep_folds"),
    [
        ("medium", -0.1, -4, LIGHT, 0),  # Fine-tuning gained nothing, so no more is tried.
        ("high", -0.1, -4, DEEP, 3),
        ("medium", -3, -1, LIGHT, 1),
        ("medium", -2, -4, DEEP, 3),
    ],
)
def test_the_rehearsal_chooses_the_length(
    rehearsed, monkeypatch, level, light, deep, chosen, deep_folds
):
    played = []

    def play(_, fold, which):
        played.append(which)
        return light if which == LIGHT else deep

    def score_folds(shifts):
        return {"vim": [scores_with(s if isinstance(s, int | float) else -0.1)[0] for s in shifts]}

    monkeypatch.setattr(Rehearsal, "play", play)
    monkeypatch.setattr(levels, "score_folds", score_folds)
    start = Start(Catalog(rehearsed), "pvit", Hardware.choose("cpu"))
    start.catalog.config = changed(rehearsed, "train.epochs=null", f"effort={level}")
    assert levels.choose_level(start)[0] == chosen
    assert played.count(DEEP) == deep_folds


def test_settings_override_the_schedule_and_the_batch_grows_with_the_images(rehearsed):
    free = changed(rehearsed, "train.epochs=null", "train.learning_rate=null").train
    assert plan(free, LIGHT, 600) == (600, 3, 16, 3e-5, 0.5)
    assert plan(free, DEEP, 10**6) == (10**6, 2, 256, 2e-4, 0.25)
    fixed = free.model_copy(update={"epochs": 7, "frozen": 0, "batch_size": 4, "learning_rate": 1})
    assert plan(fixed, DEEP, 600) == (600, 7, 4, 1, 0)


@pytest.mark.parametrize(("room", "runs"), [(2**20, [6, 2]), (1, [6, 4])])
def test_frozen_tokens_are_computed_once_within_the_bound(rehearsed, monkeypatch, room, runs):
    network, cache, counts = Catalog(rehearsed).network("pvit"), tokens.FrozenTokens(3), []
    network.body.lower(3).requires_grad_(False)
    images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    expected, real = cache.compute(network, images), cache.compute
    monkeypatch.setattr(tokens, "MAX_BYTES", room)
    monkeypatch.setattr(cache, "compute", lambda n, own: counts.append(len(own)) or real(n, own))
    for keys in (torch.arange(6), torch.tensor([7, 0, 6, 3, 1])):
        torch.testing.assert_close(cache(network, images[keys], keys), expected[keys])
    assert counts == runs


def test_a_damaged_rehearsal_is_made_again(rehearsed, tmp_path):
    config = rehearsed.at(shutil.copytree(rehearsed.workspace.root, tmp_path / "w"))
    file = config.workspace.weights / "pvit" / "rehearsal.safetensors"
    before = file.read_bytes()
    file.write_bytes(before[:-1])
    train.run(config, then_predict=False)
    assert file.read_bytes() == before

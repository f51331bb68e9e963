"""Stage two: batches, the objective, resuming, and the ablations."""

import csv
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from conftest import LEARNING, LEARNT, changed, run_stages, shell
from devices import full_gpus
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.utils import parameters_to_vector

from pvit.errors import PvitError
from pvit.hardware import Hardware
from stages import train
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks
from stages.train import batches as batching
from stages.train import loop, passes
from stages.train.learner import rate_factor
from stages.train.objective import Objective
from stages.train.start import Start
from stages.train.tokens import FrozenTokens

QUICKLY = ["train.learning_rate=0.001", "train.batch_size=64"]


@pytest.fixture(scope="module")
def batches(scored):
    catalog = Catalog(scored)
    preprocessing = catalog.manifest("tiny").spec.preprocessing
    split, store = catalog.split("train"), catalog.store("tiny", "train")
    return batching.Batches(split, store, preprocessing, torch.device("cpu"), workers=3)


@pytest.fixture(scope="module")
def truth(batches):
    """Each training image's class and stored logits, by its pixels as read from its own file."""
    paths, logits = batches.store.column("paths").tolist(), batches.store.column("logits")
    pixels = (batches.preprocessing(Image.open(path).convert("RGB")).tobytes() for path in paths)
    labels = (int(path.split("/")[-2][1]) for path in paths)
    return dict(zip(pixels, zip(labels, logits.tolist(), strict=True), strict=True))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.integers(0, 99), st.integers(0, 9), st.integers(3, 90), st.integers(1, 3), st.integers(1, 7)
)
def test_each_image_meets_its_own_logits_once(batches, truth, seed, epoch, size, ranks, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "WINDOW_SHARDS", window)
        shares = [list(batches.epoch(seed, epoch, size, 0, Ranks(n, ranks))) for n in range(ranks)]
    assert {len(share) for share in shares} == {len(truth) // size}
    rows = [row for share in shares for batch in share for row in zip(*batch[:3], strict=True)]
    keys = [image.numpy().tobytes() for image, _, _ in rows]
    assert len(set(keys)) == len(keys) == len(truth) // size * size
    assert [truth[key] for key in keys] == [(int(label), row.tolist()) for _, label, row in rows]


def test_each_epoch_has_a_new_order(batches):
    def order(seed, epoch):
        return [row.shard.paths[row.position] for row in batches.shuffled_rows(seed, epoch)]

    assert order(0, 0) == order(0, 0)
    assert order(0, 1) != order(0, 0) != order(1, 0)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_the_loss_equals_its_formula(scored, batches, count):
    network, batch = Catalog(scored).network("pvit").train(), next(batches.first(8, 8))
    settings = scored.train.model_copy(update={"prior_dropout": 0, "patch_dropout": 0})
    objective = Objective(network, settings, FrozenTokens(3))
    pieces = objective.pieces(batch, torch.Generator().manual_seed(3), count)
    loss, accuracy = sum(map(objective, pieces))
    intact = network(batch.images, batch.prior_logits).logits
    order = torch.randperm(4, generator=torch.Generator().manual_seed(3))
    assert order.tolist() != [0, 1, 2, 3]
    table = network.body.vit.pos_embed.data
    table[:, 1:] = table[:, 1:][:, order]
    shuffled = network(batch.images[:2], batch.prior_logits[:2]).logits
    entropy = torch.nn.functional.cross_entropy
    expected = entropy(intact, batch.labels) + 0.5 * entropy(shuffled, torch.full((2, 6), 1 / 6))
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(accuracy, (intact.argmax(1) == batch.labels).float().mean())


def test_pvit_starts_as_its_trunk_with_halved_and_raised_logits(scored, batches):
    start = Start(Catalog(scored), "pvit", Hardware.choose("cpu", "float32"))
    head, images = start.head(), next(batches.first(8, 8)).images
    features = start.trunk(images).features
    network = start.network(head, start.classes, frozen=0)
    torch.testing.assert_close(network.head(features), 0.5 * head(features) + 10)


def trained_weights(config):
    """All that training may change, as one vector, after training from the start."""
    shutil.rmtree(config.workspace.weights)
    train.run(config, then_predict=False)
    return parameters_to_vector(Catalog(config).network("pvit").parameters()).detach()


@pytest.fixture(scope="module")
def in_one_pass(scored, tmp_path_factory):
    """The weights at the start, and after training with QUICKLY."""
    root = shutil.copytree(scored.workspace.root, tmp_path_factory.mktemp("one") / "workspace")
    config = changed(scored.at(root), *QUICKLY)
    start = trained_weights(changed(config, *QUICKLY, "train.learning_rate=1e-30"))
    return start, trained_weights(config)


def assert_trained_alike(weights, start, expected):
    moved = (expected - start).norm()
    assert moved > 0.1
    assert (weights - expected).norm() < 0.002 * moved


def test_a_batch_in_several_passes_trains_the_same_network(workspace, in_one_pass, monkeypatch):
    monkeypatch.setattr(Hardware, "batch_size", lambda *_, **__: 25)
    assert_trained_alike(trained_weights(changed(workspace, *QUICKLY)), *in_one_pass)


@full_gpus
def test_a_full_gpu_trains_the_same_network_in_more_passes(
    workspace, in_one_pass, monkeypatch, fault
):
    """Memory runs short in the third step, and again after that step has summed a gradient."""
    sizes, real = [], Objective.forward

    def forward(objective, piece):
        sizes.append(len(piece.rows.labels))
        if len(sizes) in (3, 5):
            raise fault()
        return real(objective, piece)

    monkeypatch.setattr(Objective, "forward", forward)
    assert_trained_alike(trained_weights(changed(workspace, *QUICKLY)), *in_one_pass)
    assert sizes[:5] == [64, 64, 64, 32, 32]
    assert set(sizes[5:]) == {16}


def test_ranks_settle_their_passes_before_they_share_gradients(scored, batches, monkeypatch):
    objective = Objective(Catalog(scored).network("pvit"), scored.train, FrozenTokens(3))
    real = Objective.forward

    def forward(objective, piece):
        if len(piece.rows.labels) > 2:
            raise torch.OutOfMemoryError
        return real(objective, piece)

    monkeypatch.setattr(Objective, "forward", forward)
    monkeypatch.setattr(passes.DistributedDataParallel, "__init__", lambda *_, **__: None)
    steps = passes.Passes(objective, 1)
    steps.distribute(next(batches.first(8, 8)))
    assert steps.count == 4
    assert all(each.grad is None for each in objective.parameters())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_network_learns_from_chance(workspace, monkeypatch, precision):
    """A CPU that lacks bfloat16 emulates it."""
    kinds, real = set(), torch.nn.Linear.forward

    def forward(layer, rows):
        result = real(layer, rows)
        kinds.update([result.dtype] if result.requires_grad else [])
        return result

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    config = changed(workspace, *LEARNING, f"runtime.precision={precision}")
    assert run_stages(config).accuracy["pvit"] > LEARNT
    assert kinds == {getattr(torch, precision)}
    assert {each.dtype for each in Catalog(config).network("pvit").parameters()} == {torch.float32}


def test_without_learning_that_network_stays_near_chance(workspace):
    config = changed(workspace, *LEARNING, "train.epochs=1", "train.learning_rate=0.000003")
    assert run_stages(config).accuracy["pvit"] < 40


def test_the_rate_rises_then_falls():
    rates = [rate_factor(step, 20, 0.25) for step in range(20)]
    np.testing.assert_allclose(rates[:6], [0.2, 0.4, 0.6, 0.8, 1, 1])
    np.testing.assert_allclose([a - b for a, b in pairwise(rates[5:])], 1 / 15)


def test_only_the_upper_blocks_learn(scored):
    prior, pvit = (Catalog(scored).network(name).body for name in ("tiny", "pvit"))
    assert pvit.token.block == 3
    pvit.token = None
    assert prior.common_blocks(pvit) == 3


def test_resuming_changes_nothing(workspace, monkeypatch):
    config = changed(workspace, "train.epochs=2", "train.batch_size=64")
    train.run(config, then_predict=False)
    whole = Catalog(config).manifest("pvit")
    shutil.rmtree(config.workspace.weights)
    steps, real = [], Objective.forward

    def stop_at_the_ninth(*arguments):
        steps.append(1)
        if len(steps) == 9:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Objective, "forward", stop_at_the_ninth)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train.run(config, then_predict=False)
    train.run(config, then_predict=False)
    assert len(steps) == 12 + 1
    assert Catalog(config).manifest("pvit") == whole
    with (config.workspace.curves / "val.csv").open() as stream:
        assert [row["step"] for row in csv.DictReader(stream)] == ["6", "12"]


def test_the_paper_recipe_learns_without_the_prior_model(new_workspace, tmp_path):
    size = "train.scratch={width: 32, depth: 2, heads: 2, mlp_width: 64, patch_size: 8}"
    small = [size, "train.epochs=6", "train.batch_size=32", "train.learning_rate=0.002"]
    config = new_workspace(tmp_path, *small, recipe="paper")
    run_stages(config, "priors")
    (tmp_path / "artifacts/priors/tiny/network/weights.safetensors").rename(tmp_path / "aside")
    train.run(config)
    (tmp_path / "aside").rename(tmp_path / "artifacts/priors/tiny/network/weights.safetensors")
    scores = run_stages(config)
    assert Catalog(config).manifest("pvit").spec.token.block == 0
    assert scores.accuracy["pvit"] > 80 and scores.agreement["pvit"]["test"] > 85
    assert scores.choice.networks == ["tiny"]


def test_viper_and_a_pvit_without_its_token(workspace):
    config = changed(workspace, "train.networks=[pvit,viper]", "train.prior_token=false")
    scores = run_stages(config)
    assert Catalog(config).manifest("pvit").spec.token is None
    assert "pge-ed" in scores.detectors["pvit"] and "pge-ed" not in scores.detectors["viper"]
    assert scores.accuracy["viper"] == scores.accuracy["pvit"] > 80


def test_zero_epochs_leave_the_priors_alone(workspace):
    scores = run_stages(changed(workspace, "train.epochs=0"))
    assert {row.network for row in scores.rows} == {"tiny"}
    assert Catalog(workspace).has_store("pvit", "test")  # The setting was for that run alone.
    train.run(changed(workspace, "train.epochs=0").at(workspace.workspace.root))
    assert [path.name for path in workspace.workspace.weights.iterdir()] == ["nothing-trained.txt"]
    train.run(workspace)
    assert [path.name for path in workspace.workspace.weights.iterdir()] == ["pvit"]


def test_zero_epochs_give_dvc_no_empty_folder(new_workspace, tmp_path):
    run_stages(new_workspace(tmp_path, "train.epochs=0", ood=[]), "train")
    done = shell("dvc", "commit", "--force", "train", "predict", cwd=tmp_path)
    assert "is empty" not in done.stdout + done.stderr
    assert (tmp_path / "dvc.lock").read_text().count("path: artifacts/networks") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.learning_rate=1e30"], "Lower train.learning_rate"),
        (["train.trunk=resnet"], "plain timm ViT"),
        (["train.trunk=scratch", "train.scratch.patch_size=5"], "no multiple"),
    ],
)
def test_a_failed_run_leaves_the_earlier_network(workspace, settings, message):
    with pytest.raises(PvitError, match=message):
        train.run(changed(workspace, *settings))
    assert Catalog(workspace).has_network("pvit")


@full_gpus
def test_a_gpu_too_small_for_one_image_names_the_settings(workspace, monkeypatch, fault):
    def full(*_):
        raise fault()

    monkeypatch.setattr(Objective, "forward", full)
    with pytest.raises(PvitError, match=r"train\.batch_size"):
        train.run(changed(workspace, "seed=0", "train.alpha=1"))

"""`pipeline init`, params.yaml and the recipes."""

import sys
from pathlib import Path

import pytest
from conftest import run_stages, shell

from pipeline.arguments import settle
from pipeline.init import workspace_files
from pvit.errors import PvitError
from stages import params

CHECKOUT = Path(__file__).parents[1]


def test_the_checkout_is_the_embedded_workspace(tmp_path):
    files = workspace_files(*settle(tmp_path), in_git=True)
    for name in ("params.yaml", "dvc.yaml", ".dvc/config", ".dvcignore"):
        assert (CHECKOUT / name).read_text() == files[name], name


def test_help_imports_nothing_heavy(tmp_path):
    script = "import sys, pipeline.main; print(*sys.modules)"
    loaded = shell(sys.executable, "-c", script, cwd=tmp_path).stdout.split()
    assert not {"torch", "numpy", "pydantic", "zarr", "rich"} & set(loaded)


def test_odd_paths_and_names_survive_params_yaml(cli, tmp_path):
    odd = tmp_path / "tëst: #1 'a' \"b\" ${c} 画像"
    odd.mkdir()
    ood = [f"{name}={odd.name}" for name in ("2024", "null", "1e3", "v1.2")]
    arguments = [part for text in ood for part in ("--ood", text)]
    assert (
        cli(tmp_path, "init", "w", "--train", odd.name, *arguments, "--set", "train.alpha=1e-5")[0]
        == 0
    )
    config = params.load(tmp_path / "w")
    assert config.data.id == {"train": f"../{odd.name}"}
    assert config.data.ood == dict.fromkeys(("2024", "null", "1e3", "v1.2"), f"../{odd.name}")
    assert config.train.alpha == 1e-5
    assert "tëst" not in (tmp_path / "w/dvc.yaml").read_text()


def test_init_never_overwrites(cli, tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert cli(tmp_path, "init", ".")[0] == 0
    before = (tmp_path / "params.yaml").read_text()
    code, _, error = cli(tmp_path, "init", ".", "--set", "seed=3")
    assert code == 1 and "exists already" in error
    assert (tmp_path / "params.yaml").read_text() == before
    assert (tmp_path / ".gitignore").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.epoch=3"], "did you mean 'epochs'"),
        (["--set", "train.epochs=-1"], "train.epochs"),
        (["--set", "train.epochs"], "KEY=VALUE"),
        (["--set", "data=3"], "data"),
        (["--set", "data.near=[absent]"], "data.ood lacks"),
        (["--train", "absent"], "absent does not exist"),
        (["--train", "."], "outside the image folder"),
        (["--ood", "."], "NAME=PATH"),
        (["--ood", "a;rm=."], "only letters"),
        (["--ood", "mean=."], "reserved"),
        (["--prior", "resnet18.a1_in1k", "--prior", "resnet18.a2_in1k"], "Tell them apart"),
        (["--recipe", "papr"], "paper"),
    ],
)
def test_a_bad_argument_is_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    code, out, error = cli(tmp_path, "init", "w", *arguments)
    assert (code, out, error.count("\n")) == (1, "", 1) and message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "name", "model"),
    [
        ("timm/resnet18.a1_in1k", "resnet18", "timm/resnet18.a1_in1k"),
        ("small=resnet18.a1_in1k", "small", "timm/resnet18.a1_in1k"),
        ("microsoft/resnet-50", "resnet-50", "transformers/microsoft/resnet-50"),
        ("torchvision/vit_b_16.IMAGENET1K_V1", "vit_b_16", "torchvision/vit_b_16.IMAGENET1K_V1"),
    ],
)
def test_priors_are_named_from_their_specs(tmp_path, text, name, model):
    priors = settle(tmp_path, priors=[text])[0].priors
    assert {key: prior.model for key, prior in priors.items()} == {name: model}


def test_params_yaml_as_editors_save_it(tmp_path):
    text = "seed: 4\ntrain:\n  learning_rate: 1e-3\n"
    for data in (
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
    ):
        (tmp_path / "params.yaml").write_bytes(data)
        config = params.load(tmp_path)
        assert (config.seed, config.train.learning_rate) == (4, 0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2"),
        ("seed: 1\n\ttrain: 2", "line 2"),
        ("- 1", "key: value"),
        ("bundle:", "bundle: it is empty"),
        ("data: {id: {train: []}}", "data.id.train: give a path, or a list"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 2**21, "1 MiB"),
        ("a: &a [*a, *a]", "limit of 200,000"),
    ],
    ids=range(8),
)
def test_a_bad_params_yaml_is_explained(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(PvitError, match=message):
        params.load(tmp_path)


def test_the_paper_recipe_has_the_papers_numbers(tmp_path):
    train = settle(tmp_path, recipe="paper")[0].train
    assert tuple(train.scratch.model_dump().values()) == (384, 12, 6, 768, 16)
    assert (train.epochs, train.batch_size, train.warmup * train.epochs) == (20, 256, 5)
    assert (train.alpha, train.weight_decay, train.viper_weight) == (0.1, 0.001, 0)


@pytest.mark.parametrize(
    ("recipe", "sets"),
    [("imagenet-vit", 7), ("imagenet-swag", 7), ("cifar100-vit", 6), ("cifar100-resnet18", 6)],
)
def test_each_set_up_of_the_paper_runs_at_small_size(recipe, sets, new_workspace, tmp_path):
    import timm
    import torchvision

    config, comment = settle(tmp_path, recipe=recipe)
    assert (len(config.data.ood), config.train.trunk) == (sets, "scratch") and "AUROC" in comment
    assert len(config.data.fetch) == (5 if "cifar" in recipe else 0)
    library, name = config.priors[config.required_priors[0]].model.split("/")
    architecture, tag = name.split(".")
    if library == "timm":
        assert name in timm.list_pretrained()
    else:
        assert tag in torchvision.models.get_model_weights(architecture).__members__
    size = "train.scratch={width: 16, depth: 1, heads: 2, mlp_width: 16}"
    small = [size, "data.calibration_share=0.1", "score.detectors=[pge-ce]"]
    scores = run_stages(new_workspace(tmp_path, *small, recipe=recipe))
    assert scores.detectors["pvit"] == ["pge-ce"]

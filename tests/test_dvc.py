"""The pipeline as users run it: through DVC, in separate processes."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import posix_only, shell
from ruamel.yaml import YAML

from pipeline import dvc_file
from stages import params

CHECKOUT = Path(__file__).parents[1]


def repro(folder, **environment):
    """The stages that ran, and what they said."""
    done = shell("dvc", "repro", cwd=folder, **environment)
    return re.findall(r"Running stage '(.+)'", done.stdout), done.stderr


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    shell("git", *identity, *arguments, cwd=folder)


def test_a_workspace_through_its_life(new_workspace, images, tmp_path):
    sources, root = tmp_path / "my $images; #1", tmp_path / "workspace"
    shutil.copytree(images, sources)
    untouched = {path: path.read_bytes() for path in sources.rglob("*.png")}
    root.mkdir()
    git(root, "init")
    paths = {name: str(sources / name) for name in ("train", "test")}
    new_workspace(
        root, "score.detectors=[pge-ed,vim]", ood=[f"digits={sources / 'digits'}"], **paths
    )
    assert {"pack@train", "precompute-priors", "train", "score", "report", "bundle"} < set(
        repro(root)[0]
    )
    assert untouched == {path: path.read_bytes() for path in sources.rglob("*.png")}
    assert repro(root)[0] == []
    assert "pge-ed" in shell("pipeline", "score", "--guidance", "ed", cwd=root).stdout
    assert "up to date" in shell("dvc", "status", cwd=root).stdout
    assert "auto.auroc" in shell("dvc", "metrics", "show", "--md", cwd=root).stdout
    assert "Training loss" in shell("dvc", "plots", "show", "--json", cwd=root).stdout

    # One OOD set is added, and an image of the other is removed.
    text = (root / "params.yaml").read_text()
    (root / "params.yaml").write_text(
        text.replace("  ood:\n", f"  ood:\n    noise: '{sources / 'noise'}'\n")
    )
    max((sources / "digits").iterdir()).unlink()
    stages, said = repro(root)
    packs = {"pack-ood@noise", "pack-ood@digits"}
    assert set(stages) == packs | {"precompute-priors", "predict", "score", "report"}
    assert set(re.findall(r"stored (\S+)", said)) == {"ood-noise", "ood-digits"}
    assert "ood-digits: 64 of 99 images are done" in said

    # A clone at another path, on which the images are absent
    shell("dvc", "remote", "add", "--default", "local", tmp_path / "remote", cwd=root)
    shell("dvc", "push", cwd=root)
    git(root, "add", ".")
    git(root, "commit", "--message", "Results")
    git(tmp_path, "clone", root, "clone")
    shutil.rmtree(sources)
    shell("dvc", "pull", cwd=tmp_path / "clone")
    scored = shell("pipeline", "score", cwd=tmp_path / "clone")
    assert scored.stdout == shell("pipeline", "score", cwd=root).stdout
    assert "up to date" in shell("dvc", "status", "score", cwd=tmp_path / "clone").stdout
    verdicts = shell(
        "pipeline", "detect", "artifacts/bundle", images / "noise", cwd=tmp_path / "clone"
    )
    assert verdicts.stdout.count("unknown") >= 38


@posix_only
def test_dvc_sees_linked_folders_and_weights_named_later(
    new_workspace, images, tiny_prior, tmp_path
):
    root, train, real = tmp_path / "workspace", tmp_path / "train", tmp_path / "elsewhere"
    shutil.copytree(images / "train", train)
    (train / "d0").rename(real)
    (train / "d0").symlink_to(real)
    new_workspace(root, train=str(train), test=None, ood=[])
    first, later = tiny_prior.partition("@")[2], tmp_path / "later.safetensors"
    shutil.copy(first, later)
    (root / "params.yaml").write_text((root / "params.yaml").read_text().replace(first, str(later)))
    shell("dvc", "repro", "precompute-priors", cwd=root)
    shell("dvc", "repro", "precompute-priors", cwd=root)  # Records the dep that the first added.
    min(real.iterdir()).unlink()
    later.write_bytes(later.read_bytes()[:-1] + b"\x01")
    status = json.loads(shell("dvc", "status", "--json", cwd=root).stdout)
    assert status["pack@train"] == [{"changed deps": {str(train / "d0"): "modified"}}]
    assert status["precompute-priors"] == [{"changed deps": {str(later): "modified"}}]
    (train / "d0").unlink()
    shell("pipeline", "pack", cwd=root)
    assert "d0" not in (root / "dvc.yaml").read_text()


def test_dvc_sees_each_of_several_relative_paths(new_workspace, images, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(images / "train", old / "a")
    shutil.copytree(images / "test", old / "b ${x}")
    monkeypatch.chdir(old)
    new_workspace(old / "w", train=["a", "b ${x}"], test=None, ood=[])
    assert "630 images" in shell("dvc", "repro", "pack", cwd=old / "w").stderr
    assert str(old / "a") not in (old / "w/dvc.lock").read_text()
    old.rename(new)
    for name in ("a", "b ${x}"):
        min((new / name / "d0").iterdir()).unlink()
    status = json.loads(shell("dvc", "status", "--json", "pack", cwd=new / "w").stdout)
    changed = {str(new / "a"): "modified", str(new / "b ${x}"): "modified"}
    assert status == {"pack@train": [{"changed deps": changed}]}


def test_dvc_yaml_follows_a_path_that_becomes_a_list(new_workspace, images, tmp_path, caplog):
    new_workspace(tmp_path, test=None, ood=[])
    file, paths = tmp_path / "dvc.yaml", [str(images / "train"), str(images / "test")]
    single = file.read_text()
    config = params.validate({"data": {"id": {"train": paths}}}, tmp_path)
    dvc_file.refresh(config)
    assert YAML(typ="safe").load(file)["stages"]["pack"]["do"]["deps"] == sorted(paths)
    file.write_text(f"{single}# Mine\n")
    dvc_file.refresh(config)
    assert f"does not watch {images / 'test'}" in caplog.text


@posix_only
def test_a_link_that_dvc_cannot_name_is_passed_over(new_workspace, images, tmp_path, caplog):
    (train := tmp_path / "train").mkdir()
    (train / "caf\udce9").symlink_to(images / "train/d0")
    (train / "plain").symlink_to(images / "train/d1")
    config = new_workspace(tmp_path / "w", train=str(train))
    written = (tmp_path / "w/dvc.yaml").read_text()
    assert "train/plain" in written and "train/caf" not in written and "caf\\xe9" in caplog.text
    shutil.rmtree(train)
    dvc_file.refresh(config)
    assert (tmp_path / "w/dvc.yaml").read_text() == written


def test_an_edited_dvc_yaml_is_left_alone(new_workspace, tmp_path):
    config, file = new_workspace(tmp_path), tmp_path / "dvc.yaml"
    written = file.read_text()
    outdated = written.replace("tiny.safetensors", "old.safetensors")
    for before, after in ((outdated, written), (f"{outdated}# Mine\n",) * 2):
        file.write_text(before)
        dvc_file.refresh(config)
        assert file.read_text() == after and outdated != written


@pytest.mark.examples
def test_pvit_separates_unknown_digits_under_each_guidance(tmp_path):
    """The embedded example as `make run` has it, in a folder without git."""
    shell("pipeline", "init", tmp_path, cwd=tmp_path)
    repro(tmp_path)
    with (tmp_path / "results/metrics.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["ood_set"] == "digits"]
    auroc = {row["detector"]: float(row["auroc"]) for row in rows}
    assert min(auroc["pge-ce"], auroc["pge-ed"], auroc["pge-kl"]) > 70
    assert auroc["auto"] > 85


@pytest.mark.slow
def test_an_ablation_runs_as_an_experiment(new_workspace, tmp_path):
    git(tmp_path, "init")
    new_workspace(tmp_path, "score.detectors=[pge-ed,pge-kl]")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--message", "Start")
    changes = ["train.alpha=1", "train.prior_token=false", "score.guidance=kl"]
    shell(
        "dvc", "exp", "run", *(part for change in changes for part in ("-S", change)), cwd=tmp_path
    )
    assert '"token": null' in (tmp_path / "artifacts/weights/pvit/manifest.json").read_text()
    assert "pge.auroc" in shell("dvc", "metrics", "show", "--md", cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [str(CHECKOUT), f"git+{CHECKOUT.as_uri()}"], ids=["wheel", "git"]
)
def test_an_installed_package_works_outside_the_checkout(source, tmp_path):
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip"]
    shell(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source, cwd=tmp_path)
    shell(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    assert (site / "pvit/py.typed").is_file()
    installed = {"PYTHONPATH": str(site), "cwd": tmp_path}
    where = shell(sys.executable, "-c", "import stages; print(stages.__file__)", **installed)
    assert where.stdout.startswith(str(site))
    small = ["--set", "image_size=28", "--set", "train.epochs=1"]
    shell(site / "bin/pipeline", "init", "workspace", *small, **installed)
    repro(tmp_path / "workspace", PYTHONPATH=str(site))
    for output in ("results/report.html", "artifacts/bundle/manifest.json"):
        assert (tmp_path / "workspace" / output).is_file()


def test_dvc_yaml_watches_the_examples_that_teach_the_bundle(new_workspace, images, tmp_path):
    new_workspace(tmp_path)
    file, noise = tmp_path / "dvc.yaml", str(images / "noise")
    plain = file.read_text()
    settings = (tmp_path / "params.yaml").read_text()
    for paths in ([noise, "mistyped"], [noise], []):
        taught = settings.replace("  unknown: []", f"  unknown: {json.dumps(paths)}")
        (tmp_path / "params.yaml").write_text(taught)
        dvc_file.refresh(params.load(tmp_path))
        deps = YAML(typ="safe").load(file)["stages"]["bundle"]["deps"]
        assert (noise in deps) == (paths == [noise])
    assert file.read_text() == plain

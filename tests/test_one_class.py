"""Training images of one class, or with no labels."""

import csv
import json
import shutil
import tarfile

import numpy as np
import pytest
from bundles import close, load, scores_of
from conftest import run_stages

from pvit.errors import PvitError
from pvit.fitting.auto import ONE_CLASS_SUM
from pvit.names import KNOWN
from pvit.preprocessing import prepare
from stages import pack
from stages.common.catalog import Catalog


def test_a_flat_folder_gives_a_report_verdicts_and_onnx(new_workspace, images, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    flat = {split: str(images / split / "d0") for split in ("train", "test")}
    config = new_workspace(tmp_path, **flat)
    scores = run_stages(config)
    assert list(scores.detectors) == ["tiny"]
    assert tuple(term.detector for term in scores.choice.terms) == ONE_CLASS_SUM
    auto = next(row for row in scores.rows if (row.detector, row.ood_set) == ("auto", "digits"))
    assert auto.auroc > 90
    assert scores.accuracy == {}
    code, out, err = cli(tmp_path, "score")
    assert code == 0, err
    assert "accuracy" not in out
    assert json.loads((config.workspace.results / "metrics.json").read_bytes())["accuracy"] == {}
    folder = config.workspace.bundle
    detect = ("detect", folder, images / "noise", "--output", "out.csv", "--html", "out.html")
    for command in (("report",), ("bundle",), detect, ("export-onnx", folder, "one.onnx")):
        code, _, err = cli(tmp_path, *command)
        assert code == 0, err
    page = (config.workspace.results / "report.html").read_text(encoding="utf-8")
    assert "since there is only one class" in page
    assert "There is only one class, so accuracy is not measured." in page
    assert "<dt>Accuracy" not in page
    assert 'id="confidence"' not in page
    with (tmp_path / "out.csv").open() as file:
        rows = {(row["class"], row["verdict"], row["confidence"]) for row in csv.DictReader(file)}
    assert rows == {(KNOWN, "unknown", "")}

    bundle, paths = load(config), sorted((images / "test/d0").iterdir())
    (style,) = bundle.group.preprocessings
    pixels = np.stack([prepare(path, [style])[style] for path in paths])
    session = onnxruntime.InferenceSession(tmp_path / "one.onnx")
    _, exported, _ = session.run(None, {"images": pixels})
    assert exported.tolist() == close(scores_of(bundle.detect(paths)))


@pytest.mark.parametrize("kind", ["class", "list", "archive", "shards"])
def test_each_kind_of_source_gives_one_class(new_workspace, images, tmp_path, kind):
    files = sorted(shutil.copytree(images / "train/d0", tmp_path / "images/good").iterdir())
    (tmp_path / "list.csv").write_text("path\n" + "".join(f"{file}\n" for file in files))
    with tarfile.open(tmp_path / "good.tar", "w") as archive:
        archive.add(tmp_path / "images/good", "good")
    source = tmp_path / {"list": "list.csv", "archive": "good.tar"}.get(kind, "images")
    if kind == "shards":
        other = new_workspace(tmp_path / "other", ood=[f"flat={source}"])
        pack.run(other, ["ood-flat"])
        source = other.workspace.shards("ood-flat")
    config = new_workspace(tmp_path / "workspace", train=str(source), test=None, ood=[])
    pack.run(config)
    catalog = Catalog(config)
    assert catalog.split("train").classes == ["good" if kind == "class" else KNOWN]
    assert sum(split.rows for split in catalog.splits(config.splits).values()) == 80
    assert (config.networks, catalog.networks) == (["tiny", "pvit"], ["tiny"])


def test_loose_files_beside_a_class_folder_get_no_class(new_workspace, images, tmp_path):
    shutil.copytree(images / "train/d0", tmp_path / "images")
    shutil.copytree(images / "train/d1", tmp_path / "images/d1")
    config = new_workspace(tmp_path / "w", train=str(tmp_path / "images"), test=None, ood=[])
    with pytest.raises(PvitError, match="has no class"):
        pack.run(config)

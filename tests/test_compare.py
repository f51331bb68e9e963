"""`pipeline compare`: paired by the images' contents."""

import shutil
import sys

import numpy as np
import pytest
from conftest import run_stages, shell
from sklearn.metrics import roc_auc_score

from stages import compare
from stages.common.catalog import Catalog
from stages.common.scores import current_scores

QUICK = ("train.epochs=0", "score.detectors=[energy,knn]", "bundle.detector=other/knn(k=1)")


@pytest.fixture(scope="module")
def other(new_workspace, images, tiny_prior, tmp_path_factory):
    """The same prior by another name. `digits` is in another order, and lacks ten images."""
    root = tmp_path_factory.mktemp("other")
    (root / "digits").mkdir()
    for number, path in enumerate(sorted((images / "digits").iterdir(), reverse=True)[10:]):
        shutil.copy(path, root / "digits" / f"{number:03d}.png")
    options = {"ood": [f"digits={root / 'digits'}"], "priors": [f"other{tiny_prior[4:]}"]}
    config = new_workspace(root / "work", *QUICK, **options)
    run_stages(config)
    return config


def test_the_same_scores_in_another_order_do_not_differ(scored, other):
    result = compare.run(scored, other)
    auto, *lines = result.lines
    assert [line[:2] for line in lines] == [("tiny / other", "energy"), ("tiny / other", "knn")]
    for before, after, low, high in (line.auroc for line in lines):
        assert [after - before, low, high] == pytest.approx([0, 0, 0], abs=0.05)
    columns = current_scores(Catalog(other)).columns(other.workspace.scores)
    known, unknown = (columns["other", split, "auto"] for split in ("test", "ood-digits"))
    truth = [1] * len(known) + [0] * len(unknown)
    before, after, low, high = auto.auroc
    assert after == pytest.approx(100 * roc_auc_score(truth, np.r_[known, unknown]))
    assert low < after - before < high


def test_the_command_says_that_the_images_differ(scored, other, cli, tmp_path):
    code, out, _ = cli(tmp_path, "compare", scored.workspace.root, other.workspace.root)
    assert code == 0
    assert "The images differ in `ood-digits`: A has 100 and B 90. Only the 90 in both" in out
    assert "only A has the OOD set noise" in out
    assert "Only A scored these on pvit: pge-ce" in out
    assert "`test`" not in out
    roots = scored.workspace.root, other.workspace.root
    assert "must have the OOD set 'noise'" in cli(tmp_path, "compare", *roots, "--ood", "noise")[2]
    assert "no params.yaml" in cli(tmp_path, "compare", roots[0], tmp_path)[2]


def test_it_writes_nothing_and_loads_no_torch(scored, workspace):
    root = workspace.workspace.root
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    script = (
        "import atexit, sys; from pipeline.main import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    out = shell(
        sys.executable, "-c", script, "compare", ".", scored.workspace.root, cwd=root
    ).stdout
    assert out.endswith("False\n")
    assert "differ" not in out and "+0.0 [+0.0, +0.0]" in out
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before

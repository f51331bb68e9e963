"""Detectors with settings, from the user's file, and from pytorch-ood."""

import csv
import json

import numpy as np
import pytest
import torch
from conftest import changed, shell
from safetensors.torch import load, save
from test_docs import blocks

import pvit
from pipeline import dvc_file
from pvit.detector_names import DetectorName, parse_sum
from pvit.detectors import DETECTORS, create, restore
from pvit.errors import PvitError
from pvit.networks.factories import import_factory
from pvit.outputs import Head, Outputs
from stages import params, report, score
from stages.common.catalog import Catalog
from stages.common.scores import current_scores

EXAMPLE = next(block for block in blocks("docs/detectors.md", "python") if "class Near" in block)
HEADER = "import torch\nfrom pvit.detectors import Detector\nclass Mine(Detector):\n"
FORWARD = "    def forward(self, logits, features, prior_logits=None):\n"

_random = torch.Generator().manual_seed(0)
HEAD = Head(torch.randn(4, 16, generator=_random), torch.zeros(4))
_labels = torch.arange(300) % 4
_features = HEAD.weight[_labels].relu() + 0.5 * torch.rand(300, 16, generator=_random)
ROWS = Outputs(HEAD(_features), _features, labels=_labels)
TRAIN, NEW = ROWS[:260], ROWS[260:]


def write_params(config, *overrides):
    (config.workspace.root / "params.yaml").write_text(params.render(changed(config, *overrides)))
    return changed(config)


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("rmds++()", "rmds++"),
        (" gen ( top = 5,gamma=1e-1 )", "gen(gamma=0.1, top=5)"),
        ('C:/my (old) code/a.py:B(x="a.py:C")', "C:/my (old) code/a.py:B(x='a.py:C')"),
    ],
)
def test_a_name_has_one_spelling(text, spelt):
    assert str(DetectorName.parse(text)) == spelt
    assert DetectorName.parse(spelt) == DetectorName.parse(text)


def test_a_plus_in_a_name_a_path_or_a_number_does_not_split_a_sum():
    terms = parse_sum("a/rmds+++b/x+y/m.py:M(p=1e+3) + a/knn", ["a", "b"])
    assert [str(name) for _, name in terms] == ["rmds++", "x+y/m.py:M(p=1000.0)", "knn"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("knn(5)", "KEY=VALUE"),
        ("knn(k=5", "KEY=VALUE"),
        ("knn(k=len('ab'))", "KEY=VALUE"),
        ("knn(k=1)(k=2)", "KEY=VALUE"),
        ("knn(k=1, k=2)", "KEY=VALUE"),
        ("nci(alpha=1e999)", "KEY=VALUE"),
        ("knn(n=5)", "no setting 'n'. It has: k"),
        ("gen(gamma='x')", "wrong type"),
        ("mine:Near", "FILE.py:CLASS"),
        ("absent.py:Near", "absent.py does not exist"),
        ("pytorch-ood:ODIN", "works on logits or features"),
        ("pytorch-ood:ViM(dim=3)", "It has: d"),
        ("pytorch-ood:ViM", "missing 1 required .* 'd'"),
    ],
)
def test_a_bad_name_is_refused_in_one_line(text, cause):
    with pytest.raises(PvitError, match=cause) as refused:
        create(text).fit(TRAIN, HEAD)
    assert "\n" not in str(refused.value)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def (", "SyntaxError.*line 1"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        ("Other = 1", "defines no Mine"),
        ("class Mine: pass", "subclass of pvit.detectors.Detector"),
        (HEADER + "    pass", "must define forward"),
        (HEADER + FORWARD + "        return logits @ features", "line 5: RuntimeError"),
        (HEADER + FORWARD + "        return logits", r"\(rows,\), not shape \(40, 4\)"),
        (HEADER + "    def __init__(self): pass\n" + FORWARD + "        pass", "super"),
        (EXAMPLE.replace("Nearness", "Mine").replace("needs_fit", "fits"), "needs_fit = True"),
        (EXAMPLE.replace("Nearness", "Mine").replace("].mean", "].m"), "line .*AttributeError"),
    ],
)
def test_a_fault_in_the_users_file_is_one_line(code, cause, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(PvitError, match=cause) as refused:
        create(f"{tmp_path}/mine.py:Mine").fit(TRAIN).score(NEW)
    assert "\n" not in str(refused.value)


def test_the_users_detector_cannot_change_the_rows_of_others(tmp_path):
    (tmp_path / "mine.py").write_text(HEADER + FORWARD + "        return features.zero_().sum(1)")
    rows = NEW.map(torch.clone)
    create(f"{tmp_path}/mine.py:Mine").score(rows)
    assert torch.equal(rows.features, NEW.features)


@pytest.mark.parametrize("scores", ["logits[:, 0] - logits.mean()", "torch.rand(len(logits))"])
def test_scores_that_a_bundle_could_not_repeat_are_not_saved(scores, tmp_path):
    (tmp_path / "mine.py").write_text(f"{HEADER}{FORWARD}        return {scores}")
    detector = create(f"{tmp_path}/mine.py:Mine")
    detector.keep_probe(NEW[:7])
    with pytest.raises(PvitError, match="Mine cannot be saved"):
        detector.state()


SAVED = "DICE(p=0.5) EnergyBased(t=2) Entropy fDBD GEN GMM KLMatching LTS(p=0.2) Mahalanobis"
SAVED += " MaxLogit MaxSoftmax NCI NNGuide(k=3) PNML RMD SHE TemperatureScaling ViM(d=4)"


@pytest.mark.parametrize("name", SAVED.split())
def test_pytorch_oods_detectors_score_the_same_after_saving(name):
    detector = create(f"pytorch-ood:{name}").fit(TRAIN, HEAD)
    detector.keep_probe(TRAIN)
    copy = restore(f"pytorch-ood:{name}", load(save(detector.state())), {})
    assert torch.equal(copy.score(NEW), detector.score(NEW))


@pytest.mark.parametrize(("theirs", "ours"), [("EnergyBased", "energy"), ("fDBD", "fdbd")])
def test_pytorch_oods_sign_is_turned_round(theirs, ours):
    scores = [create(name).fit(TRAIN, HEAD).score(NEW) for name in (f"pytorch-ood:{theirs}", ours)]
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["KNN(k=3)", "OpenMax(alpha=2, tailsize=5)"])
def test_a_state_that_is_no_tensors_is_refused_by_name(name):
    detector = create(f"pytorch-ood:{name}").fit(TRAIN, HEAD)
    assert detector.score(NEW).isfinite().all()
    with pytest.raises(PvitError, match=rf"pytorch-ood:{name[:3]}.* cannot go into a bundle"):
        detector.state()


def test_only_detectors_of_features_suit_one_class():
    suited = {name for name, kind in DETECTORS.items() if not kind.needs_classes}
    gaussian = {"mahalanobis", "mahalanobis++", "mahalanobis-shrunk", "ssd"}
    assert suited == gaussian | {"knn", "knn-mean"}


def test_all_kinds_stand_side_by_side_and_a_changed_file_scores_again(workspace, cli):
    root, own = workspace.workspace.root, "=a&<i>_b/auto.py:Nearness(power=1)"
    file = root / own.partition(":")[0]
    file.parent.mkdir()
    file.write_text(EXAMPLE)
    listed = f"[knn(k=1), knn( k=9 ), gen(top=3, gamma=1), pytorch-ood:MaxLogit, {own}]"
    config = write_params(workspace, f"score.detectors={listed}", "bundle.detector=tiny/msp")
    for _ in range(2):  # The second run replaces the first one's export.
        code, out, err = cli(root, "score", "--export", "scores.csv")
        assert code == 0, err
    names = ["knn(k=1)", "knn(k=9)", "gen(gamma=1, top=3)", "pytorch-ood:MaxLogit", own]
    assert current_scores(Catalog(config)).detectors["tiny"] == names
    assert own in out
    with (root / "results/metrics.csv").open(newline="") as stream:
        assert {row["detector"] for row in csv.DictReader(stream)} == {
            "auto",
            *names[:4],
            f"'{own}",
        }
    assert (
        own.partition(":")[0] in params.read_settings(root / "dvc.yaml")["stages"]["score"]["deps"]
    )

    def stored(name):
        return score.run(config).columns(config.workspace.scores)["tiny", "test", name]

    train, test = (Catalog(config).store("tiny", s).column("features") for s in ("train", "test"))
    distances = np.abs(test - train.mean(0)).sum(1)
    np.testing.assert_allclose(stored(own), -distances, rtol=1e-4)
    assert (stored("knn(k=1)") > stored("knn(k=9)")).all()
    page = report.run(config).read_text()
    assert "=a&amp;&lt;i&gt;_b/auto.py" in page and "<i>_b" not in page
    assert r"=a\&\<i\>\_b/auto.py" in (root / "results/table.md").read_text()
    assert r"=a\&\textless{}i\textgreater{}\_b/auto.py" in (root / "results/table.tex").read_text()
    file.write_text(EXAMPLE.replace("return -", "return "))
    np.testing.assert_allclose(stored(own), distances, rtol=1e-4)


def test_a_bundle_runs_only_the_class_that_it_is_given(workspace, images, cli):
    root = workspace.workspace.root
    (root / "ideas").mkdir()
    (root / "ideas/first.py").write_text(EXAMPLE)
    (root / "ideas/second.py").write_text(EXAMPLE.replace("features - self.mean", "features"))
    own = "tiny/ideas/first.py:Nearness + tiny/ideas/second.py:Nearness"
    text = f"bundle.detector={own} + tiny/pytorch-ood:ViM(d=8) + tiny/knn(k=2)"
    config = write_params(workspace, text, "score.detectors=[]")
    assert cli(root, "score")[0] == cli(root, "bundle")[0] == 0
    folder = config.workspace.bundle
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not any(b"ideas" in path.read_bytes() for path in files)

    paths = [
        images / "noise" / p for p in Catalog(config).store("tiny", "ood-noise").column("paths")
    ]
    first, second = (f"ideas/{name}.py:Nearness" for name in ("first", "second"))
    bundle = pvit.load(folder, "cpu", "float32", dict(map(import_factory, [first, second])))
    scores = current_scores(Catalog(config))
    expected = scores.columns(config.workspace.scores)["tiny", "ood-noise", "auto"]
    np.testing.assert_allclose([each.score for each in bundle.detect(paths)], expected, rtol=1e-2)
    assert "--factory FILE.py:Nearness" in cli(root, "detect", folder, paths[0])[2]
    assert (
        "does not score as it did" in cli(root, "detect", folder, paths[0], "--factory", first)[2]
    )
    both = ("--factory", first, "--factory", second)
    assert "\nunknown " in cli(root, "detect", folder, paths[0], *both)[1]
    code, _, err = cli(root, "export-onnx", folder, "detector.onnx", *both)
    assert code == 0, err

    (root / "ideas/first.py").write_text(EXAMPLE + "\n# Edited\n")
    assert "Run `pipeline score`" in cli(root, "bundle")[2]


def test_a_path_in_a_bundle_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    with pytest.raises(PvitError, match="run only if you pass it"):
        restore(f"{tmp_path}/mine.py:Mine", {}, {})
    assert not (tmp_path / "ran").exists()


def test_init_finds_the_file_from_the_current_folder(new_workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(EXAMPLE)
    settings = "score.detectors=[mine.py:Nearness]", "bundle.detector=tiny/mine.py:Nearness"
    config = new_workspace(tmp_path / "work", *settings)
    assert config.score.detectors == ["../mine.py:Nearness"]
    assert config.bundle.detector == "tiny/../mine.py:Nearness"
    assert f'"../mine.py"  {dvc_file.MARK}' in (tmp_path / "work/dvc.yaml").read_text()


@pytest.mark.slow
def test_dvc_scores_again_when_the_file_changes(workspace):
    root = workspace.workspace.root
    (root / "mine.py").write_text(EXAMPLE)
    write_params(workspace, "score.detectors=[mine.py:Nearness]", "bundle.detector=tiny/msp")
    tables = []
    for code in (EXAMPLE, EXAMPLE.replace("return -", "return ")):
        (root / "mine.py").write_text(code)
        shell("dvc", "repro", "--single-item", "score", cwd=root)
        tables.append((root / "results/metrics.csv").read_text())
    assert tables[0] != tables[1]

"""Stage three: the figures, the files that hold them, and the choice of `auto`."""

import csv
import json
import shutil

import numpy as np
import pytest
import zarr
from conftest import changed, run_stages
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.metrics import roc_auc_score

from pvit.errors import PvitError
from pvit.fitting import auto
from pvit.fitting.weights import FIXED_SUM
from stages import score
from stages.common.catalog import Catalog
from stages.common.rows import open_fitter
from stages.common.scores import current_scores
from stores.tables import write_csv


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def by_formula(config, split):
    own, prior = (
        zarr.open_group(config.workspace.artifacts / folder / f"{split}.zarr", mode="r")["logits"][
            :
        ].astype(float)
        for folder in ("networks/pvit", "priors/tiny")
    )
    energy, log_prior = logsumexp(own, 1), log_softmax(prior, 1)
    return {
        ("pvit", "pge-ce"): energy * log_prior[np.arange(len(own)), own.argmax(1)],
        ("pvit", "pge-kl"): -energy
        * (np.exp(log_prior) * (log_prior - log_softmax(own, 1))).sum(1),
        ("pvit", "pge-ed"): energy * np.linalg.norm(prior - own, axis=1),
        ("pvit", "energy"): energy,
        ("tiny", "msp"): softmax(prior, 1).max(1),
        ("tiny", "maxlogit"): prior.max(1),
    }


def test_the_table_equals_the_formulas(scored):
    rows = read_csv(scored.workspace.results / "metrics.csv")
    assert list(rows[0])[:5] == ["network", "detector", "ood_set", "auroc", "fpr95"]
    assert rows[0]["detector"] == "auto"
    table = {(row["network"], row["detector"], row["ood_set"]): row for row in rows}
    for key, known in by_formula(scored, "test").items():
        figures = {}
        for name in ("digits", "noise"):
            unknown = by_formula(scored, f"ood-{name}")[key]
            truth = [1] * len(known) + [0] * len(unknown)
            accepted = unknown >= np.sort(known)[7]  # 143 of 150 are kept
            figures[name] = 100 * np.array(
                [roc_auc_score(truth, [*known, *unknown]), accepted.mean()]
            )
        figures |= {"mean": (figures["digits"] + figures["noise"]) / 2}
        figures |= {"mean-near": figures["digits"], "mean-far": figures["noise"]}
        for name, expected in figures.items():
            row = table[*key, name]
            assert [float(row["auroc"]), float(row["fpr95"])] == pytest.approx(expected, abs=0.01)
            assert float(row["auroc_low"]) <= float(row["auroc"]) <= float(row["auroc_high"])
    headline = json.loads((scored.workspace.results / "metrics.json").read_text())
    assert headline["pge-ed"]["auroc"] == float(table["pvit", "pge-ed", "mean"]["auroc"])
    store = zarr.open_group(scored.workspace.predictions / "pvit/test.zarr", mode="r")
    predicted = store["logits"][:].argmax(1)
    right, same = predicted == store["labels"][:], predicted == store["prior_logits"][:].argmax(1)
    assert headline["accuracy"]["pvit"] == pytest.approx(100 * right.mean(), abs=0.01)
    assert headline["agreement"]["pvit"] == pytest.approx(100 * same.mean(), abs=0.01)


def test_a_guidance_changes_only_what_is_shown(workspace, cli):
    results = workspace.workspace.results
    before = {path: path.read_bytes() for path in results.glob("metrics.*")}
    code, out, _ = cli(workspace.workspace.root, "score", "--guidance", "ed")
    assert code == 0 and "pge-ed" in out and "pge-ce" not in out and "mahalanobis++" in out
    assert before == {path: path.read_bytes() for path in results.glob("metrics.*")}


def test_exported_scores_come_with_their_paths(workspace, cli, tmp_path):
    cli(workspace.workspace.root, "score", "--export", tmp_path / "scores.csv")
    rows = [row for row in read_csv(tmp_path / "scores.csv") if row["split"] == "test"]
    assert all(row["path"].split("/")[-2] == row["label"] for row in rows)
    expected = by_formula(workspace, "test")["pvit", "pge-ed"]
    np.testing.assert_allclose([float(row["pvit/pge-ed"]) for row in rows], expected, rtol=1e-5)


def test_a_name_is_never_a_formula_in_csv(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", 'd,"e"\nf', "g\rh"]
    write_csv(tmp_path / "t.csv", ["name", "n"], [{"name": name, "n": -1.5} for name in names])
    rows = read_csv(tmp_path / "t.csv")
    assert [row["name"] for row in rows] == ["'=1+1", "'+a", "'-b", "'@c", *names[4:]]
    assert rows[0]["n"] == "-1.5"


def test_auto_reads_only_train_and_val(workspace):
    expected = auto.choose(open_fitter(Catalog(workspace)))
    artifacts = workspace.workspace.artifacts
    for store in list(artifacts.glob("*/*/*.zarr")):
        if store.stem not in ("train", "val"):
            shutil.rmtree(store)
    for folder in [
        artifacts / "scores",
        artifacts / "shards/test",
        *artifacts.glob("shards/ood-*"),
    ]:
        shutil.rmtree(folder)
    assert auto.choose(open_fitter(Catalog(workspace))) == expected
    assert "held-out" in expected.reason


@pytest.mark.parametrize(("won", "lost", "kept"), [(4, 0, True), (5, 0, False), (9, 3, True)])
def test_an_unrehearsed_pvit_is_left_out_when_its_prior_is_clearly_more_accurate(
    scored, monkeypatch, won, lost, kept
):
    rows = np.arange(48)
    right = {"tiny": rows >= lost, "pvit": rows < 48 - won}
    monkeypatch.setattr(auto, "_is_correct", lambda _, name: right[name])
    fitter = open_fitter(Catalog(scored))
    fitter.rows.networks["pvit"] = fitter.rows.networks["pvit"]._replace(rehearsed=None)
    choice = auto.choose(fitter)
    assert ("pvit" in choice.networks, "clearly less accurate" in choice.reason) == (kept, not kept)


def test_auto_is_the_sum_that_it_states(scored):
    scores = current_scores(Catalog(scored))
    columns, choice = scores.columns(scored.workspace.scores), scores.choice
    expected = sum(
        term.weight * (columns[term.network, "test", term.detector] - term.mean) / term.deviation
        for term in choice.terms
    )
    np.testing.assert_allclose(columns[choice.classifier, "test", "auto"], expected, atol=1e-9)
    assert next(row for row in scores.rows if row.ood_set == "mean").auroc > 85


def test_a_head_that_had_more_classes_is_not_specialised(scored):
    manifest = Catalog(scored).manifest("tiny")

    def specialised(outputs, own_head=True):
        spec = manifest.spec.model_copy(update={"arguments": {"num_classes": outputs}})
        return manifest.model_copy(update={"spec": spec, "own_head": own_head}).specialised

    assert (specialised(6), specialised(1000), specialised(6, False)) == (True, False, False)


def test_two_classes_take_the_fixed_sum(new_workspace, images, tmp_path):
    for name in ("d0", "d1"):
        shutil.copytree(images / "train" / name, tmp_path / "two" / name)
    settings = ["train.epochs=0", "data.calibration_share=0.2"]
    config = new_workspace(
        tmp_path / "w", *settings, train=str(tmp_path / "two"), test=None, ood=[]
    )
    scores = run_stages(config)
    assert [term.detector for term in scores.choice.terms] == list(FIXED_SUM)
    assert "too few" in scores.choice.reason and not scores.rows


def test_a_named_detector_becomes_auto(workspace):
    scores = score.run(changed(workspace, "bundle.detector=pvit/rmds++ + tiny/rmds+++tiny/knn"))
    assert scores.choice.formula == "pvit/rmds++ + tiny/rmds++ + tiny/knn"
    scores = score.run(
        changed(workspace, "bundle.detector=pvit/pge-ed", "score.detectors=[pge-ed]")
    )
    figures = {row.detector: row.auroc for row in scores.rows if row.ood_set == "mean"}
    assert figures["auto"] == figures["pge-ed"] and len(figures) == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("bundle.detector=vim", "NETWORK/DETECTOR"),
        ("bundle.detector=tiny/pge-ed", "has a prior"),
        ("bundle.detector=tiny/ash", "negative"),
        ("score.detectors=[mahalonobis]", "mahalanobis"),
    ],
)
def test_a_detector_that_cannot_serve_is_refused(workspace, setting, message):
    with pytest.raises(PvitError, match=message):
        score.run(changed(workspace, setting))

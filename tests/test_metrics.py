"""The metrics, against scikit-learn, their definitions and known figures."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics as oracle

from pvit import metrics
from pvit.errors import PvitError

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
tied_scores = st.lists(st.integers(-6, 6), min_size=1, max_size=45).map(np.array)


def test_the_two_conventions_on_gaussians():
    quantiles = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    figures = metrics.evaluate(-quantiles, -(3 + 2 * quantiles))
    assert list(figures) == ["auroc", "fpr95", "id_rejected95", "aupr_in", "aupr_out"]
    assert list(figures.values())[:3] == pytest.approx([91.0, 24.9, 61.4], abs=0.06)


def test_the_two_conventions_on_ties():
    known, unknown = [2] * 94 + [1] * 6, [1] * 50 + [0] * 50
    assert metrics.fpr95(known, unknown) == 50
    assert metrics.id_rejected95(known, unknown) == 6


@quick
@given(tied_scores, tied_scores)
def test_equal_scikit_learn(known, unknown):
    truth, scores = np.r_[np.ones(len(known)), np.zeros(len(unknown))], np.r_[known, unknown]
    fpr, tpr, _ = oracle.roc_curve(truth, scores, drop_intermediate=False)
    rejected, caught, _ = oracle.roc_curve(1 - truth, -scores, drop_intermediate=False)
    assert metrics.evaluate(known, unknown) == pytest.approx(
        {
            "auroc": 100 * oracle.roc_auc_score(truth, scores),
            "fpr95": 100 * fpr[tpr >= 0.95][0],
            "id_rejected95": 100 * rejected[caught >= 0.95][0],
            "aupr_in": 100 * oracle.average_precision_score(truth, scores),
            "aupr_out": 100 * oracle.average_precision_score(1 - truth, -scores),
        }
    )
    np.testing.assert_allclose(metrics.roc_curve(known, unknown), [100 * fpr, 100 * tpr])


@quick
@given(tied_scores, tied_scores)
def test_only_the_order_of_scores_matters(known, unknown):
    expected = metrics.evaluate(known, unknown)
    for change in (lambda x: 1e6 * x, lambda x: 1 + 1e-12 * x, np.exp, np.flip):
        assert metrics.evaluate(change(known), change(unknown)) == expected
    assert metrics.auroc(unknown, known) == pytest.approx(100 - expected["auroc"])


@quick
@given(tied_scores, tied_scores)
def test_oscr_is_the_area_under_its_curve(known, unknown):
    correct = np.arange(len(known)) % 3 > 0
    levels = np.arange(7, -7, -1)[:, None]
    area = np.trapezoid(((known >= levels) & correct).mean(1), (unknown >= levels).mean(1))
    assert metrics.oscr(known, correct, unknown) == pytest.approx(100 * area)


@quick
@given(tied_scores, tied_scores, tied_scores)
def test_a_bootstrap_equals_the_metrics_of_its_resamples(known, first, second):
    samples = metrics.bootstrap(known, [first, second], resamples=4, seed=3)
    assert samples.shape == (4, 2, 2)
    generators = [np.random.default_rng([3, position]) for position in range(3)]
    for sample in samples:
        sides = zip(generators, (known, first, second), strict=True)
        drawn, *sets = (random.choice(side, len(side)) for random, side in sides)
        expected = [[metrics.auroc(drawn, each), metrics.fpr95(drawn, each)] for each in sets]
        np.testing.assert_allclose(sample, expected, atol=1e-9)


def test_bootstraps_are_paired_and_as_wide_as_theory_says(monkeypatch):
    known, unknown = np.random.default_rng(0).normal(size=(2, 300))
    samples = metrics.bootstrap(known, [unknown])
    # With no signal, AUROC has the variance of the Mann-Whitney statistic.
    low, high = metrics.interval(samples)
    assert (high - low)[0, 0] == pytest.approx(392 * np.sqrt(601 / 12 / 300**2), rel=0.1)
    assert low[0, 0] < metrics.auroc(known, unknown) < high[0, 0]
    assert (metrics.bootstrap(known + 0.01, [unknown]) - samples)[:, 0, 0].std() < 0.1
    assert not np.array_equal(metrics.bootstrap(known, [unknown], seed=1), samples)
    monkeypatch.setattr(metrics, "KEPT_DRAW_BYTES", 0)
    assert np.array_equal(metrics.bootstrap(known, [unknown, known[:9]])[:, :1], samples)


def test_tensors_are_accepted():
    known = torch.tensor([1.0, 3.0], requires_grad=True).bfloat16()
    assert metrics.auroc(known, torch.tensor([0, 2])) == 75


@pytest.mark.parametrize("bad", [[], [1, np.nan], [np.inf], [[1, 2]]])
def test_bad_scores_are_refused(bad):
    for metric in (metrics.auroc, metrics.id_rejected95, metrics.aupr_out, metrics.evaluate):
        with pytest.raises(PvitError, match=" known"):
            metric(bad, [1])
        with pytest.raises(PvitError, match="unknown"):
            metric([1], bad)
    with pytest.raises(PvitError, match="unknown"):
        metrics.bootstrap([1], [bad])
    with pytest.raises(PvitError, match="correct"):
        metrics.oscr([1, 2], bad, [1])


def test_metrics_and_rates_load_without_torch():
    check = "import sys, pvit.metrics, pvit.calibration; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

"""Conformal p-values, and the statistics of alarms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import betabinom, binomtest

from pvit.calibration import check_rate, excess_p_value, needed, p_values, rate_interval
from pvit.errors import PvitError

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
tied_scores = st.lists(st.integers(-6, 6), min_size=2, max_size=25).map(torch.tensor)


@quick
@given(tied_scores, tied_scores)
def test_p_values_follow_their_definition(calibration, scores):
    expected = (1 + (calibration <= scores[:, None]).sum(1).numpy()) / (len(calibration) + 1)
    assert p_values(calibration.sort().values, scores).tolist() == expected.tolist()


@quick
@given(tied_scores, st.floats(0.01, 0.99))
def test_leaving_each_score_out_raises_no_more_alarms_than_the_rate(scores, rate):
    scores = scores.sort().values
    places = torch.arange(len(scores))
    alarms = sum(p_values(scores[places != i], scores[i, None]).item() <= rate for i in places)
    assert alarms / len(scores) <= rate


def test_a_score_that_is_not_finite_gets_the_least_p_value():
    scores = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    assert p_values(torch.arange(19.0), scores).tolist() == [0.05, 0.05, 0.05, 1]


def test_the_traced_p_values_equal_the_searched_ones():
    calibration = torch.tensor([0.0, 1.0, 1.0, 2.0])

    class Calibrated(torch.nn.Module):
        def forward(self, scores):
            return p_values(calibration, scores)

    scores = torch.tensor([-1, 0, 1, 1.5, 3, torch.nan, torch.inf])
    program = torch.export.export(Calibrated(), (scores,))
    assert "searchsorted" not in str(program.graph)
    assert torch.equal(program.module()(scores), p_values(calibration, scores))


@quick
@given(st.floats(1e-6, 0.999) | st.integers(2, 10_000).map(lambda n: 1 / n))
def test_needed_is_the_least_number_that_can_raise_an_alarm(rate):
    assert 1 / (needed(rate) + 1) <= rate < 1 / needed(rate)


def test_rates_are_checked():
    assert [needed(rate) for rate in (0.1, 0.05, 0.03, 0.01)] == [9, 19, 33, 99]
    check_rate(0.05, 19)
    with pytest.raises(PvitError, match=r"5% needs at least 19 .* there are 18"):
        check_rate(0.05, 18)
    for rate in (0, 1, 5, float("nan")):
        with pytest.raises(PvitError, match="between 0 and 1"):
            check_rate(rate, 1000)


@pytest.mark.parametrize(("alarms", "total"), [(0, 20), (7, 150), (20, 20)])
def test_the_interval_is_clopper_pearson(alarms, total):
    assert rate_interval(alarms, total) == pytest.approx(binomtest(alarms, total).proportion_ci())


@pytest.mark.parametrize("unknown", [0, 1, 60, 400, 1000])
def test_excess_is_beta_binomial(unknown):
    expected = betabinom(1000, 29, 71).pmf(np.arange(unknown, 1001)).sum()
    # 0.29 × 100 rounds to just under 29, yet the p-value 29 / 100 is an alarm.
    assert excess_p_value(unknown, 1000, 0.29, 99) == pytest.approx(expected, rel=1e-6, abs=0)


def test_excess_matches_a_simulation():
    draws = torch.rand(1000, 140, generator=torch.Generator().manual_seed(0))
    alarms = np.array([(p_values(row[:40].sort().values, row[40:]) <= 0.1).sum() for row in draws])
    assert excess_p_value(15, 100, 0.1, 40) == pytest.approx((alarms >= 15).mean(), abs=0.035)

"""`EmbeddingDetector` is a scikit-learn outlier detector, with the bundle's promise."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from pvit import EmbeddingDetector


@pytest.mark.filterwarnings("ignore:.*too few for a false-alarm rate")
@parametrize_with_checks([EmbeddingDetector()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("labelled", [True, False])
def test_in_a_pipeline_the_rate_holds_and_new_digits_are_caught(labelled):
    X, y = load_digits(return_X_y=True)
    rates, caught = [], []
    for seed in range(6):
        known = np.random.default_rng(seed).permutation(np.flatnonzero(y < 6))
        train, new = np.split(known, [700])
        steps = make_pipeline(PCA(40), EmbeddingDetector(random_state=seed))
        steps.fit(X[train], y[train] if labelled else None)
        rates.append(np.mean(steps.predict(X[new]) == -1))
        caught.append(np.mean(steps.predict(X[y >= 6]) == -1))
    assert 0.02 < np.mean(rates) < 0.08
    assert np.mean(caught) > 0.6
    rows = steps[0].transform(X)
    assert ((steps[1].p_values(rows) <= 0.05) == (steps[1].predict(rows) == -1)).all()


def test_repeated_rows_and_groups_count_once():
    X = np.random.default_rng(0).normal(size=(100, 8))
    assert len(EmbeddingDetector().fit(np.repeat(X, 5, axis=0)).calibration_) == 25
    near = np.repeat(X, 5, axis=0) + np.random.default_rng(1).normal(0, 0.01, (500, 8))
    assert len(EmbeddingDetector().fit(near, groups=np.arange(500) // 5).calibration_) == 25


def test_too_few_rows_flag_nothing_and_say_so():
    X = np.random.default_rng(0).normal(size=(12, 8))
    with pytest.warns(UserWarning, match="12 rows are too few"):
        detector = EmbeddingDetector().fit(X)
    assert (detector.predict(-100 * X) == 1).all()

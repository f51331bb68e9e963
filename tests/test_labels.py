"""Whole numbers as labels and groups stay exact, however large."""

import numpy as np
import pytest
import torch

import pvit
from pvit.errors import PvitError
from pvit.fitting.examples import one_each, read_examples

LARGE = [2**53, 2**53 + 1, 2**63 - 1, 2**63 - 2]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_large_labels_and_groups_stay_apart(form):
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    items = read_examples(images, form(LARGE), form(LARGE)).items
    assert [item.label for item in items] == LARGE
    assert [item.group for item in items] == list(map(str, LARGE))


def test_other_numbers_keep_their_meaning():
    given = [3.0, -1, -1.0, float("nan"), None, True, np.uint64(2**64 - 1), 10**400]
    assert one_each(given, 8, "labels") == [3, None, None, None, None, 1, 2**64 - 1, 10**400]


def test_a_float_that_may_have_merged_two_numbers_is_refused():
    with pytest.raises(PvitError, match="too large for a float"):
        one_each(np.array([*LARGE, np.nan]), 5, "groups")


def test_the_estimator_keeps_large_classes_and_groups_apart():
    numbers = np.arange(120)
    rows = np.random.default_rng(0).normal(size=(120, 4)) + 5 * (numbers[:, None] % 2)
    fitted = pvit.EmbeddingDetector(detector="knn").fit(
        rows, 2**60 + numbers % 2, groups=2**60 + numbers
    )
    assert len(fitted.head_.weight) == 2

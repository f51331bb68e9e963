"""The probability that a class is right: its formula, its fit, and the images that fit it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

from pvit.bundle.format import Threshold
from pvit.confidence import Confidence
from pvit.fitting.assembly import assemble
from pvit.fitting.confidence import fit_confidence, platt
from pvit.fitting.fitter import Fitter
from pvit.fitting.rows import SplitRows
from pvit.outputs import Outputs
from stages.common.catalog import Catalog
from stages.common.rows import open_rows

SPLITS = ("train", "val", "calibration", "test")
FROM_CALIBRATION = Threshold(split="calibration", rows=[])


@pytest.fixture
def rows(scored):
    return open_rows(Catalog(scored), SPLITS, scored.networks)


def with_batches(rows, split, change):
    networks = {
        name: each._replace(outputs={**each.outputs, split: change(each.outputs[split])})
        for name, each in rows.networks.items()
    }
    return replace(rows, networks=networks)


def unlabelled(batches):
    return [replace(batch, labels=torch.full((len(batch),), -1)) for batch in batches]


@pytest.mark.parametrize("classes", [2, 7])
def test_the_identity_is_the_softmaxs_top_probability(classes):
    logits = torch.randn(50, classes, generator=torch.Generator().manual_seed(0)) * 2
    logits[0] = 1
    torch.testing.assert_close(Confidence()(logits), logits.double().softmax(1).amax(1))


def test_it_keeps_rising_where_the_softmax_has_rounded_to_one():
    logits = torch.zeros(2000, 3)
    logits[:, 1] = torch.linspace(0, 200, 2000)
    assert (Confidence(slope=3, bias=1)(logits).diff() > 0).all()


def test_the_fit_finds_the_true_slope_and_bias():
    random = np.random.default_rng(0)
    odds = random.uniform(-1, 20, 20_000)
    fitted = platt(odds, random.random(len(odds)) < expit(0.3 * odds - 0.8))
    assert (fitted.slope, fitted.bias) == pytest.approx((0.3, -0.8), abs=0.05)


def test_no_mistakes_or_misleading_odds_give_a_moderate_rising_fit():
    odds = np.linspace(3, 12, 60)
    perfect = platt(odds, np.ones(60, bool))
    assert 1 <= perfect.slope < 2
    assert expit(perfect.bias) < 0.6  # A toss-up between two classes stays one.
    assert platt(odds, odds < 6).slope > 0


def test_the_bundle_fits_it_on_val(rows, loaded):
    val = Outputs.concatenate(rows.networks[loaded.manifest.choice.classifier].outputs["val"])
    val = val[rows.splits["val"].counted]
    top, predicted = val.logits.double().softmax(1).max(1)
    expected = platt(top.logit().numpy(), (predicted == val.labels).numpy())
    fitted = fit_confidence(rows, loaded.manifest.choice.classifier, FROM_CALIBRATION)
    assert fitted.model_dump() == pytest.approx(expected.model_dump(), abs=1e-4)
    manifest = loaded.manifest
    own = fit_confidence(rows, manifest.choice.classifier, manifest.threshold)
    assert manifest.confidence == own


def test_only_the_test_rows_that_set_the_threshold_fit_it(rows):
    threshold = Threshold(split="test", rows=list(range(0, 26, 2)))
    assert fit_confidence(rows, "tiny", threshold).images == 13
    flat = with_batches(rows, "test", unlabelled)
    assert fit_confidence(flat, "tiny", threshold) == fit_confidence(rows, "tiny", FROM_CALIBRATION)
    own = replace(flat, networks={"tiny": flat.networks["tiny"]._replace(own_head=True)})
    assert fit_confidence(own, "tiny", threshold) == Confidence()


def test_a_val_that_the_model_has_seen_gives_way_to_calibration(rows):
    seen = with_batches(replace(rows, val_was_seen=True), "val", lambda _: None)
    fitted = fit_confidence(seen, "tiny", FROM_CALIBRATION)
    assert fitted.images == len(rows.splits["calibration"].counted)
    flat = with_batches(seen, "calibration", unlabelled)
    assert fit_confidence(flat, "tiny", FROM_CALIBRATION) == Confidence()


def test_an_empty_test_is_not_measured(rows, loaded):
    splits = {**rows.splits, "test": SplitRows(np.arange(0), np.arange(0))}
    empty = with_batches(replace(rows, splits=splits), "test", lambda _: [])
    manifest, *_ = assemble(Fitter(empty), loaded.manifest.choice, 0.05)
    assert (str(manifest.test), manifest.test_by_class) == ("not measured", {})
    assert manifest.confidence == fit_confidence(rows, manifest.choice.classifier, FROM_CALIBRATION)

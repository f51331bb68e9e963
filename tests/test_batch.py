"""What `scan` and `teach` promise, on generated rows: valid p-values, and a gain."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import false_discovery_control

from pvit.bundle.batch import Scanner, discovery_level, unknown_share
from pvit.bundle.kernel import Ridge, Space
from pvit.bundle.kinds import find_kinds
from pvit.bundle.lessons import answer, fit_lessons
from pvit.bundle.rows import UNKNOWN, FeatureRows, Kept, balanced
from pvit.bundle.together import ScanSettings
from pvit.calibration import p_values
from pvit.detectors.numerics import kernel, unit
from pvit.fitting.keeping import relative_names

KNOWN, NEW = [0, 1, 2, 3], [4, 5]
WIDTHS = {"narrow": 24, "wide": 40}
CENTRES = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
FAST = ScanSettings(landmarks=64)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def draw(count, kinds=KNOWN, shift=0.0):
    """Rows of these kinds in turn. A new kind scores only a little lower than a known one."""
    truth = torch.tensor(kinds).repeat(count)[:count]
    joined = CENTRES[truth] + torch.randn(count, 64) + shift
    features = dict(zip(WIDTHS, joined.split(list(WIDTHS.values()), dim=1), strict=True))
    scores = torch.randn(count).double() - 1.3 * (truth > 3)
    return FeatureRows(features, torch.cdist(joined, CENTRES[KNOWN]).argmin(dim=1), scores=scores)


def new_kept(calibration=99):
    return Kept(draw(200), draw(calibration), draw(0))


def mixed(known, unknown):
    return FeatureRows.concatenate([draw(known), draw(unknown, NEW)])


def scan(kept, rows, settings=FAST, lessons=None):
    scanner = Scanner(kept, lessons, settings)
    return scanner.score(scanner.judge(rows))


def detect(kept, rows, lessons=None):
    old, new = (answer(lessons, r.features, r.scores, r.labels) for r in (kept.calibration, rows))
    return p_values(old.scores.sort().values, new.scores)


def flagged(p):
    return float((p <= 0.05).float().mean())


def taught(kept, rows, label):
    return fit_lessons(
        kept._replace(examples=replace(rows, labels=torch.full((len(rows),), label)))
    )


@pytest.mark.parametrize("candidates", [4096, 100])
def test_a_score_does_not_depend_on_which_rows_calibrate_or_on_their_order(candidates):
    settings = replace(FAST, candidates=candidates)
    kept, batch = new_kept(), mixed(150, 50)
    expected = scan(kept, batch, settings).scores
    assert not torch.allclose(expected, batch.scores)
    pool = FeatureRows.concatenate([batch, kept.calibration])
    order = torch.randperm(len(pool))
    rows, calibration = order[:200], order[200:]
    scores = scan(
        kept._replace(calibration=pool.take(calibration)), pool.take(rows), settings
    ).scores
    assert scores[rows < 200].tolist() == pytest.approx(
        expected[rows[rows < 200]].tolist(), abs=1e-2
    )


def test_both_rates_hold_while_far_fewer_are_missed():
    figures = []
    for _ in range(40):
        kept, batch = new_kept(), mixed(150, 50)
        p = scan(kept, batch).p_values
        found = p <= discovery_level(p, 0.2)
        wrong = float(found[:150].sum() / found.sum().clamp_min(1))
        alone = flagged(detect(kept, batch)[150:])
        figures.append((flagged(p[:150]), wrong, flagged(p[150:]), alone))
    alarms, false_discoveries, caught, alone = np.mean(figures, axis=0)
    assert alarms == pytest.approx(0.05, abs=0.012)
    assert 0.05 < false_discoveries <= 0.2
    assert 1 - caught < 0.3 * (1 - alone)


@pytest.mark.parametrize("unknown", [0, 1])
def test_a_batch_without_a_kind_mostly_keeps_the_scores_of_detect(unknown):
    batches = [mixed(200, unknown) for _ in range(10)]
    assert sum(torch.equal(scan(new_kept(), b).scores, b.scores) for b in batches) >= 7


def test_calibration_from_another_source_keeps_the_rate_and_the_gain():
    figures = []
    for _ in range(25):
        shift = torch.randn(64)
        kept = Kept(draw(200), draw(199, shift=shift), draw(0), same_source=False)
        batch = FeatureRows.concatenate([draw(150, shift=shift), draw(50, NEW, shift)])
        p = scan(kept, batch).p_values
        figures.append((flagged(p[:150]), flagged(p[150:]), flagged(detect(kept, batch)[150:])))
    alarms, caught, alone = np.mean(figures, axis=0)
    assert alarms == pytest.approx(0.05, abs=0.015)
    assert 1 - caught < 0.5 * (1 - alone)
    few = kept._replace(calibration=kept.calibration.take(np.arange(59)))
    assert torch.equal(scan(few, batch).p_values, detect(few, batch))


def test_one_known_class_is_no_new_kind():
    shares = [flagged(scan(new_kept(), draw(200, [0])).p_values) for _ in range(10)]
    assert np.mean(shares) < 0.09


def test_the_frames_of_a_known_scene_are_no_new_kind():
    kept, scenes = new_kept(), draw(40)
    frames = scenes.take(torch.arange(40).repeat(12))
    noisy = {name: own + torch.randn_like(own) / 20 for name, own in frames.features.items()}
    frames = replace(frames, features=noisy)
    alone = flagged(detect(kept, frames))
    assert flagged(scan(kept, frames).p_values) <= alone + 0.05
    assert flagged(scan(kept, frames, replace(FAST, merge_copies=False)).p_values) > alone + 0.1


def test_drift_is_told_from_new_kinds_and_keeps_the_scores_of_detect():
    kept, darker = new_kept(), draw(120, shift=torch.randn(64))
    result = scan(kept, darker)
    assert result.drift
    assert torch.equal(result.scores, darker.scores)
    for batch in (mixed(120, 0), mixed(60, 60), mixed(0, 120), draw(120, NEW[:1])):
        assert not scan(kept, batch).drift


@pytest.mark.parametrize("count", [1, 2, 30])
def test_tiny_and_identical_batches_get_finite_scores(count):
    batch = draw(1).take(torch.zeros(count, dtype=torch.long))
    assert scan(new_kept(19), batch).scores.isfinite().all()


def test_kinds_come_largest_first():
    scanner = Scanner(new_kept())
    rows = FeatureRows.concatenate([draw(10, [4]), draw(1, [0]), draw(25, [5])])
    kinds = find_kinds(scanner.judge(rows).rows, scanner.known)
    assert [sorted(kind) for kind in kinds] == [list(range(11, 36)), list(range(10))]


def test_the_range_of_the_unknown_share_covers_the_truth():
    covered = 0
    for _ in range(100):
        scores = torch.cat([torch.randn(300), torch.randn(100) - 6])
        share = unknown_share(p_values(torch.randn(150).sort().values, scores), 150)
        covered += share.low <= 0.25 <= share.high
    assert covered >= 90


def test_the_discovery_level_is_benjamini_hochbergs():
    p = torch.rand(200).double() ** 3
    expected = false_discovery_control(p.numpy()) <= 0.1
    assert (p <= discovery_level(p, 0.1)).tolist() == expected.tolist()
    assert discovery_level(torch.ones(3), 0.1) == 0


def test_left_out_predictions_are_those_of_a_refit():
    rows, targets, weights = unit(torch.randn(30, 8)), torch.randn(30), torch.rand(30) + 0.1
    found = Ridge(rows, torch.arange(30), weights, 3.0, 2.0).left_out(targets)
    near, rest = kernel(rows @ rows.T, 3.0), slice(1, None)
    solved = torch.linalg.solve(near[rest, rest] + torch.diag(2 / weights[rest]), targets[rest])
    assert float(found[0]) == pytest.approx(float(near[0, rest] @ solved), abs=2e-3)


def test_wide_features_are_projected_and_the_space_is_stored_whole():
    features = {"wide": torch.randn(20, 3000), "narrow": torch.randn(20, 5)}
    space = Space.of(features)
    assert space(features).shape == (20, 2053)
    assert torch.equal(Space.from_state(space.state(), features)(features), space(features))


def test_examples_catch_their_kind_at_the_same_rate():
    figures = []
    for _ in range(20):
        lessons = taught(kept := new_kept(), draw(5, [4]), UNKNOWN)
        figures.append([flagged(detect(kept, draw(200, k), lessons)) for k in (KNOWN, [4])])
    alarms, caught = np.mean(figures, axis=0)
    assert alarms == pytest.approx(0.05, abs=0.017)
    assert caught > 0.95


def test_a_taught_class_is_known_to_detect_and_to_scan():
    lessons, rows = taught(kept := new_kept(), draw(10, [4]), 4), draw(100, [4])
    assert (answer(lessons, rows.features, rows.scores, rows.labels).labels == 4).sum() >= 80
    batch = FeatureRows.concatenate([rows, mixed(100, 0), draw(50, [5])])
    p = scan(kept, batch, lessons=lessons).p_values
    assert flagged(p[:100]) < 0.1
    assert flagged(p[200:]) > 0.7


def test_the_sample_takes_the_classes_in_turns():
    assert balanced(np.array([0, 0, 0, 0, 1, 2, 1]), 5).tolist() == [0, 1, 4, 5, 6]


@pytest.mark.parametrize(
    ("paths", "sources", "expected"),
    [
        (["/home/me/a/x/1.png", "b/y/2.png"], ["/home/me/a", "b"], ["x/1.png", "y/2.png"]),
        (["/home/me/a/x/1.png", "/home/me/a/y/2.png"], [], ["x/1.png", "y/2.png"]),
        (["/home/me/x/1.png", "/mnt/disk/y/2.png"], [], ["x/1.png", "y/2.png"]),
        (["../me/x/1.png", "/mnt/disk/y/2.png", "image 3"], [], ["x/1.png", "y/2.png", "image 3"]),
    ],
)
def test_names_tell_nothing_of_the_machine(paths, sources, expected):
    assert relative_names(paths, sources) == expected

"""The contract that every registered detector keeps, and each score against its formula."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logsumexp, rel_entr, softmax
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler, normalize

from pvit.detectors import (
    DETECTORS,
    Reference,
    Unsuitable,
    create,
    fit_all,
    neighbours,
    score_all,
)
from pvit.detectors import reference as reference_module
from pvit.detectors.gaussian import Gaussian
from pvit.detectors.numerics import gram
from pvit.detectors.statistics import Bank, Reservoir
from pvit.errors import PvitError
from pvit.metrics import auroc
from pvit.outputs import Head, Outputs

WIDTH, CLASSES = 40, 4
PATTERNS = 4 * torch.eye(CLASSES).repeat_interleave(5, 1)
PATTERNS = torch.cat([PATTERNS, torch.zeros(CLASSES, WIDTH - 5 * CLASSES)], 1)
HEAD = Head(PATTERNS / 12 + 0.01 * torch.arange(WIDTH).cos(), torch.linspace(-0.2, 0.3, CLASSES))
LEARNERS = [name for name, kind in DETECTORS.items() if kind.needs_fit]
GAUSSIANS = [name for name, kind in DETECTORS.items() if issubclass(kind, Gaussian)]

every_detector = pytest.mark.parametrize("name", DETECTORS)


def outputs_of(features, labels=None):
    logits = HEAD(features)
    # As in practice, the prior's logits are longer, and it disagrees most where the lead is small.
    return Outputs(logits, features, 1.5 * logits + 2 * features[:, 20:24], labels)


def known(rows, seed=0, labels=None):
    """Features after a ReLU: a class lights five units of its own, over weak noise."""
    labels = torch.arange(rows) % CLASSES if labels is None else labels
    noise = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))
    return outputs_of(PATTERNS[labels] + 0.4 * noise.abs(), labels)


def unknown(rows):
    noise = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(9))
    return outputs_of(noise.relu())


TRAIN, TEST, OOD = known(400), known(60, seed=1), unknown(60)
BOTH = outputs_of(torch.cat([TEST.features, OOD.features]))


def separation(detector, test=TEST, ood=OOD):
    return auroc(detector.score(test), detector.score(ood))


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * expected.std())


class Batches:
    """Re-iterable, and counts its passes."""

    def __init__(self, outputs, size):
        self.outputs, self.size, self.passes = outputs, size, 0

    def __iter__(self):
        self.passes += 1
        for start in range(0, len(self.outputs), self.size):
            yield self.outputs[start : start + self.size]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Make these few rows cross the bounds of blocks and tiles."""
    monkeypatch.setattr(reference_module, "BLOCK_ROWS", 150)
    monkeypatch.setattr("pvit.detectors.base.BLOCK_ROWS", 50)
    monkeypatch.setattr(neighbours, "TILE_ROWS", 130)


@every_detector
class TestContract:
    def test_known_rows_score_higher(self, name):
        detector = create(name).fit(TRAIN, HEAD)
        scores = detector.score(TEST)
        assert (scores.shape, scores.dtype) == ((len(TEST),), torch.float64)
        assert separation(detector) > 90

    def test_the_classifier_and_its_outputs_are_left_as_they_are(self, name):
        train, test = TRAIN.map(torch.clone), TEST.map(torch.clone)
        head = HEAD.take(torch.arange(len(HEAD.bias)))
        create(name).fit(train, head).score(test)
        after, before = (train.arrays(), test.arrays(), head), (TRAIN.arrays(), TEST.arrays(), HEAD)
        torch.testing.assert_close(after, before, atol=0, rtol=0)

    def test_a_subset_scores_as_in_the_whole(self, name):
        detector = create(name).fit(TRAIN, HEAD)
        whole = detector.score(BOTH)
        for rows in ([77], [100, 3, 58]):
            np.testing.assert_allclose(detector.score(BOTH[rows]), whole[rows], rtol=1e-4)
        assert detector.score(BOTH[:0]).shape == (0,)

    def test_a_chunked_fit_and_a_refit_change_nothing(self, name):
        expected = create(name).fit(TRAIN, HEAD).score(BOTH)
        detector = create(name).fit(known(30, seed=5), HEAD).fit(Batches(TRAIN, 7), HEAD)
        assert_close(detector.score(BOTH), expected)

    def test_survives_json_and_safetensors(self, name):
        detector = create(name).fit(TRAIN, HEAD)
        settings = json.loads(json.dumps(detector.settings))
        copy = create(name, **settings).load_state(load(save(detector.state())))
        assert torch.equal(copy.score(BOTH), detector.score(BOTH))
        assert set(dict(copy.named_buffers())) == set(detector.state())

    def test_only_those_that_need_no_fit_score_without_one(self, name):
        detector = create(name)
        if detector.needs_fit:
            with pytest.raises(PvitError, match="not fitted"):
                detector.score(TEST)
            with pytest.raises(PvitError, match="width 40"):
                detector.fit(TRAIN, HEAD).score(replace(TEST, features=TEST.features[:, 1:]))
        else:
            assert separation(detector) > 90

    @pytest.mark.parametrize(
        "train",
        [
            known(8),
            known(24),
            known(200, labels=torch.tensor([0] * 90 + [1] * 10 + [2] * 90 + [3] * 10)),
        ],
        ids=["fewer rows than k", "fewer rows than width", "90:10"],
    )
    def test_awkward_training_rows(self, name, train):
        assert separation(create(name).fit(train, HEAD)) > 90

    def test_singular_covariances(self, name):
        alive = torch.arange(WIDTH) < 36
        train, test = (outputs_of(each.features * alive, each.labels) for each in (TRAIN, TEST))
        assert separation(create(name).fit(train, HEAD), test) > 90
        for rows in (1, CLASSES):  # No variance at all, and none within a class.
            assert create(name).fit(TRAIN[:rows], HEAD).score(BOTH).isfinite().all()

    def test_labels_may_skip_classes(self, name):
        detector = create(name).fit(TRAIN[TRAIN.labels % 2 == 1], HEAD)
        assert separation(detector, TEST[TEST.labels % 2 == 1]) > 90

    def test_zeros_stay_finite_and_nan_stays_in_its_row(self, name):
        features = TEST.features[:3].clone()
        features[0], features[1, 13] = 0, torch.nan
        scores = create(name).fit(TRAIN, HEAD).score(outputs_of(features))
        assert scores.isfinite().tolist() == [True, False, True]

    def test_leaves_its_input_alone_in_threads_and_under_autocast(self, name):
        detector = create(name).fit(TRAIN, HEAD)
        rows = BOTH.map(torch.clone)
        with torch.autocast("cpu", torch.bfloat16):
            expected = detector.score(rows)
        with ThreadPoolExecutor(2) as pool:
            assert all(torch.equal(s, expected) for s in pool.map(detector.score, [rows] * 3))
        assert all(map(torch.equal, rows.arrays().values(), BOTH.arrays().values()))


def formula(name):
    """The score of BOTH in float64 NumPy, as docs/detectors.md states it."""
    train, z, w, b = (t.double().numpy() for t in (TRAIN.features, BOTH.features, *HEAD))
    logits, prior, y = z @ w.T + b, BOTH.prior_logits.double().numpy(), TRAIN.labels.numpy()
    e, q, c, rows = logsumexp(logits, 1), softmax(logits, 1), logits.argmax(1), np.arange(len(z))
    centred = z - train.mean(0)

    def distances(points, means, residuals):
        covariance = np.cov(residuals.T, bias=True)
        if name.endswith("-shrunk"):
            covariance += 0.3 * covariance.diagonal().mean() * np.eye(WIDTH)
        precision = np.linalg.inv(covariance)
        return cdist(points, means, "mahalanobis", VI=precision).min(1) ** 2

    match name:
        case "pge-ce":
            return e * log_softmax(prior, 1)[rows, c]
        case "pge-ed":
            return e * np.linalg.norm(prior - logits, axis=1)
        case "pge-kl":
            return -e * rel_entr(softmax(prior, 1), q).sum(1)
        case "msp":
            return q.max(1) - 1
        case "maxlogit":
            return logits.max(1)
        case "energy":
            return e
        case "gen":
            return -((q * (1 - q)) ** 0.1).sum(1)
        case _ if name.startswith(("mahalanobis", "rmds")):
            if name.endswith("++"):
                train, z = normalize(train), normalize(z)
            means = np.stack([train[y == k].mean(0) for k in range(CLASSES)])
            background = distances(z, [train.mean(0)], train) if "rmds" in name else 0
            return background - distances(z, means, train - means[y])
        case "ssd":
            scaler = StandardScaler()
            train = scaler.fit_transform(normalize(train))
            return -distances(scaler.transform(normalize(z)), [train.mean(0)], train)
        case "vim":
            origin = -np.linalg.pinv(w) @ b
            space = np.linalg.svd(train - origin, full_matrices=False)[2][WIDTH // 2 :].T
            seen, new = (np.linalg.norm((x - origin) @ space, axis=1) for x in (train, z))
            return e - (train @ w.T + b).max(1).mean() / seen.mean() * new
        case "knn":
            return -np.sort(cdist(normalize(z), normalize(train)))[:, 49]
        case "knn-mean":
            return np.sort(1 - cdist(z, train, "cosine"))[:, -10:].mean(1)
        case "nnguide":
            guided = (1 - cdist(z, train, "cosine")) * logsumexp(train @ w.T + b, 1)
            return e * np.sort(guided)[:, -10:].mean(1)
        case "react":
            return logsumexp(np.minimum(z, np.percentile(train, 90)) @ w.T + b, 1)
        case "ash" | "scale":
            kept = z * (z >= np.sort(z)[:, [-4 if name == "ash" else -6]])
            factor = np.exp(z.sum(1) / kept.sum(1))[:, None]
            return logsumexp((kept if name == "ash" else z) * factor @ w.T + b, 1)
        case "fdbd":
            gaps = (cdist(w, w) + np.eye(CLASSES))[c]
            margins = (logits.max(1, keepdims=True) - logits) / gaps
            return margins.sum(1) / (CLASSES - 1) / np.linalg.norm(centred, axis=1)
        case "nci":
            return (w[c] * normalize(centred)).sum(1) + 1e-4 * np.abs(z).sum(1)
        case "kernel-ridge":
            seen = normalize(train - train.mean(0))
            means = np.stack([seen[y == k].mean(0) for k in range(CLASSES)])
            within = np.cov((seen - means[y]).T, bias=True)
            within += within.diagonal().mean() * np.eye(WIDTH)
            root = np.linalg.cholesky(np.linalg.inv(within))
            own, new = (
                np.exp(-3 * cdist(x @ root, seen @ root, "cosine")) for x in (seen, centred)
            )
            ridge = KernelRidge(alpha=0.1, kernel="precomputed").fit(own, np.eye(CLASSES)[y])
            return ridge.predict(new).max(1)
    raise AssertionError(f"Add the formula of {name} here.")


@every_detector
def test_score_equals_its_formula(name):
    assert_close(create(name).fit(TRAIN, HEAD).score(BOTH), formula(name), 1e-4)


@pytest.mark.parametrize("name", ["msp", "gen", "pge-ce", "pge-kl"])
def test_confident_rows_keep_their_order(name):
    leads = torch.arange(15.0, 500.0, 5.0)
    logits = torch.stack([torch.full_like(leads, 20.0), 20 - leads, 19 - leads], 1)
    prior = logits * torch.tensor([1.1, 1, 1])
    assert (create(name).score(Outputs(logits, logits, prior)).diff() > 0).all()


def test_cross_entropy_of_a_confident_prior_is_not_zero():
    logits = torch.tensor([[20.0, 2.0, 1.0]])
    score = create("pge-ce").score(Outputs(logits, logits, logits))
    assert score.item() == pytest.approx(-20 * (np.exp(-18) + np.exp(-19)), rel=1e-6)


@pytest.mark.parametrize("name", [*GAUSSIANS, "vim", "knn"])
@pytest.mark.parametrize("rows", [24, 400])
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_the_scale_of_features_does_not_matter(name, rows, factor):
    train, test = (replace(each, features=each.features * factor) for each in (TRAIN, BOTH))
    scaled = create(name).fit(train[:rows], Head(HEAD.weight / factor, HEAD.bias))
    assert_close(scaled.score(test), create(name).fit(TRAIN[:rows], HEAD).score(BOTH), 1e-3)


@pytest.mark.parametrize("name", [*GAUSSIANS, "vim"])
def test_rounding_after_a_layer_norm_is_not_amplified(name):
    train, test = (
        outputs_of(torch.layer_norm(each.features, [WIDTH]), each.labels) for each in (TRAIN, TEST)
    )
    detector = create(name).fit(train, HEAD)
    exact = detector.score(test)
    rounded = detector.score(replace(test, features=test.features.bfloat16()))
    assert (rounded - exact).abs().mean() < 0.1 * exact.std()


def test_rows_sorted_by_class_and_far_from_the_origin():
    train = TRAIN[TRAIN.labels.argsort()]
    train, test = (replace(each, features=each.features + 30) for each in (train, BOTH))
    assert_close(create("mahalanobis").fit(train).score(test), formula("mahalanobis"), 1e-4)


def test_all_together_take_two_passes_and_score_as_each_alone():
    batches = Batches(TRAIN, 64)
    detectors = {name: create(name) for name in DETECTORS}
    assert fit_all(detectors, Reference(batches, HEAD)) == {}
    assert batches.passes == 2
    assert detectors["knn"].bank.data_ptr() == detectors["nnguide"].bank.data_ptr()
    detectors["reloaded"] = create("knn").load_state(detectors["knn"].state())
    detectors["other bank"] = create("knn").fit(known(400, seed=3))
    scores = score_all(detectors, BOTH)
    assert list(scores) == list(detectors)
    for name, detector in detectors.items():
        assert torch.equal(scores[name], detector.score(BOTH)), name


def test_unsuitable_detectors_are_named_and_left_unfitted():
    detectors = {name: create(name).fit(TRAIN, HEAD) for name in LEARNERS}
    signed = outputs_of(TRAIN.features - 1, TRAIN.labels)
    reasons = fit_all(detectors, Reference(signed, HEAD))
    assert list(reasons) == ["ash", "scale"]
    assert "negative" in reasons["ash"]
    with pytest.raises(PvitError, match="not fitted"):
        detectors["ash"].score(TEST)
    with pytest.raises(Unsuitable):
        create("scale").fit(signed, HEAD)
    bare = fit_all(detectors, Reference(replace(TRAIN, labels=None)))
    assert "label" in bare["rmds"]
    assert "head" in bare["vim"]
    assert not {"ssd", "knn", "nnguide"} & set(bare)


def test_the_bank_is_bounded_and_keeps_rows_with_their_energies():
    whole, chunked = (Reference(rows, bank_size=90)[Bank] for rows in (TRAIN, Batches(TRAIN, 7)))
    assert whole.features.shape == (90, WIDTH)
    assert torch.equal(whole.features, chunked.features)
    rows = cdist(whole.features, normalize(TRAIN.features)).argmin(1)
    assert len(set(rows)) == 90
    assert_close(whole.energies, TRAIN.logits[rows].logsumexp(1))


def test_a_reservoir_samples_evenly_in_any_chunks():
    samples = []
    for size in (20_000, 333):
        reservoir = Reservoir(2000)
        for chunk in torch.arange(20_000).split(size):
            reservoir.add(chunk)
        samples.append(reservoir.sample())
    assert torch.equal(*samples)
    assert ((samples[0] // 2000).bincount() - 200).abs().max() < 45


def test_the_symmetric_product_equals_the_plain_one():
    assert_close(gram(TRAIN.features, panel=16), TRAIN.features.T @ TRAIN.features)


def test_vim_keeps_its_direction_when_logits_are_negative():
    train, test, ood = (replace(each, logits=each.logits - 50) for each in (TRAIN, TEST, OOD))
    assert separation(create("vim").fit(train, HEAD), test, ood) > 90


def test_a_plain_iterator_and_numpy_arrays_are_accepted():
    arrays = Outputs(**{name: array.double().numpy() for name, array in TRAIN.arrays().items()})
    head = Head(HEAD.weight.numpy(), HEAD.bias.numpy())
    assert_close(create("vim").fit(iter([arrays]), head).score(BOTH), formula("vim"), 1e-4)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: create("mahalonobis"), "Did you mean 'mahalanobis'"),
        (lambda: create("knn", neighbours=3), "It has: k"),
        (lambda: create("knn", k=0), "k must be"),
        (lambda: create("react", percentile=0.9), "from 1 to 100"),
        (lambda: create("vim", dim=WIDTH).fit(TRAIN, HEAD), "below the width"),
        (lambda: create("knn").fit([]), "no training rows"),
        (lambda: create("knn").fit([TRAIN, Outputs(OOD.logits, OOD.logits)]), "differ"),
        (lambda: create("knn").fit(replace(TRAIN, labels=TRAIN.labels + 1)), "from 0 to 3"),
        (lambda: create("knn").fit(outputs_of(TRAIN.features / 0)), "row 0 hold NaN"),
        (lambda: create("nnguide").fit(replace(TRAIN, logits=TRAIN.logits / 0)), "NaN"),
        (lambda: create("nci").fit(TRAIN, Head(HEAD.weight.T, HEAD.bias)), "need a head"),
        (lambda: create("knn").load_state({}), "keeps the tensors"),
        (lambda: create("msp").score(Outputs(TEST.labels, TEST.features)), "must be"),
        (lambda: create("pge-ed").score(replace(TEST, prior_logits=None)), "prior_logits"),
    ],
)
def test_faults_are_named(action, message):
    with pytest.raises(PvitError, match=message):
        action()


def test_the_manual_lists_every_detector_and_its_example_runs(capsys):
    manual = (Path(__file__).parents[1] / "docs/detectors.md").read_text(encoding="utf-8")
    assert [name for name in DETECTORS if f"`{name}`" not in manual] == []
    arrays = {
        f"{side}_{name}": array.numpy()
        for side, outputs in {"train": TRAIN, "test": TEST, "ood": OOD}.items()
        for name, array in outputs.arrays().items()
    }
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0], arrays)
    assert "'auroc': 100.0" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [639, 640, 655, 2048])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_search_by_groups_finds_what_sorting_finds(rows, levels):
    values = torch.randint(levels, (rows, 7), generator=torch.Generator().manual_seed(0)).float()
    found = neighbours._largest(values, 10)
    assert torch.equal(found.sort(0).values, values.sort(0).values[-10:])


@pytest.mark.parametrize("rows", [700, 1400, 2105, 2790, 7000])
@pytest.mark.parametrize("names", [("nnguide", "knn"), ("knn", "nnguide")])
def test_a_search_over_whole_and_partial_tiles_is_exact(rows, names, monkeypatch):
    monkeypatch.setattr(neighbours, "TILE_ROWS", 700)
    random = torch.Generator().manual_seed(0)
    train, test = (
        Outputs(torch.randn(count, 3, generator=random), torch.randn(count, 8, generator=random))
        for count in (rows, 60)
    )
    detectors = {name: create(name, k=30 if name == "knn" else 10) for name in names}
    assert not fit_all(detectors, Reference(train))
    scores = score_all(detectors, test)
    cosines = torch.cosine_similarity(test.features[:, None], train.features, dim=2).double()
    guided = (cosines * train.logits.logsumexp(1)).sort().values[:, -10:].mean(1)
    assert torch.allclose(scores["nnguide"], test.logits.logsumexp(1) * guided, atol=1e-4)
    assert torch.allclose(scores["knn"], -(2 - 2 * cosines.sort().values[:, -30]).sqrt(), atol=1e-4)


def test_a_search_for_more_neighbours_than_a_tile_holds():
    scores = create("knn", k=len(TRAIN)).fit(TRAIN).score(TEST)
    farthest = cdist(normalize(TEST.features), normalize(TRAIN.features)).max(axis=1)
    assert len(TRAIN) > 2 * neighbours.TILE_ROWS
    assert scores.tolist() == pytest.approx(-farthest, abs=1e-4)


@pytest.mark.parametrize("name", ["knn-mean", "nnguide"])
def test_a_search_over_several_tiles_runs_under_autograd_and_autocast(name):
    detector, features = create(name).fit(TRAIN), TEST.features.clone().requires_grad_()
    expected = detector.score(TEST).tolist()
    (scores := detector(TEST.logits, features)).sum().backward()
    assert scores.tolist() == pytest.approx(expected, rel=1e-5) and features.grad.any(dim=1).all()
    with torch.autocast("cpu", torch.bfloat16):
        assert detector(TEST.logits, TEST.features).tolist() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("width", [8, 8192])
def test_a_small_bank_holds_little_memory(width):
    bank = create("knn").fit(Outputs(torch.zeros(4, 2), torch.ones(4, width))).bank
    assert bank.shape == (4, width) and bank.untyped_storage().nbytes() <= 4 * bank.nbytes

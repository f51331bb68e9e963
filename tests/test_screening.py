"""The search with a first pass in few bits finds the neighbours that float64 finds."""

import copy

import pytest
import torch
import torch.nn.functional as F

from pvit.detectors import Reference, create, fit_all, neighbours, score_all, screening
from pvit.detectors.rounding import Bfloat16Rows, Int8Rows
from pvit.hardware import has_int8
from pvit.outputs import Head, Outputs

WIDTH = 24


@pytest.fixture(autouse=True, params=[Bfloat16Rows, Int8Rows])
def screen_small_banks(monkeypatch, request):
    if request.param is Int8Rows and not has_int8(torch.device("cpu")):
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setattr(screening, "LEAST_VALUES", 0)
    monkeypatch.setattr(screening, "PRODUCT_BYTES", 1_600_000)
    monkeypatch.setattr(screening, "quickest_rounding", lambda device: request.param)
    torch.manual_seed(0)


def crowded(rows, spread):
    """Half are spread out. The others lie within `spread` of one point."""
    features = torch.randn(rows, WIDTH)
    features[::2] = 1 + spread * features[::2]
    return features


@pytest.mark.parametrize("spread", [1, 0.1, 0.001, 0])
@pytest.mark.parametrize("scaled", [False, True])
def test_what_the_screen_calls_proved_is_right(spread, scaled):
    bank, queries = F.normalize(crowded(9003, spread)), F.normalize(crowded(200, spread))
    bank[-1] = queries[1]  # Its nearest is in the rows that fill no group.
    scales = 3 + torch.randn(9003).sign() * 4 if scaled else None
    found, proved = screening.Screen(bank, scales).largest(queries, 10)
    expected = (queries.double() @ bank.double().T * (scales if scaled else 1)).topk(10).values
    torch.testing.assert_close(found[proved].double(), expected[proved], atol=3e-6, rtol=0)
    assert proved.float().mean() > (0.95 if spread == 1 else 0.3)
    assert spread > 0.001 or not proved[::2].any()


def test_large_batches_score_as_small_ones_also_after_another_fit(monkeypatch):
    head = Head(torch.randn(4, WIDTH), torch.zeros(4))
    detectors = {name: create(name, k=k) for name, k in (("knn", 20), ("knn-mean", 3))}
    detectors["nnguide"] = create("nnguide")
    monkeypatch.setattr(neighbours, "MOST_UNPROVED", 1)
    calls, real = [], neighbours._screened
    monkeypatch.setattr(neighbours, "_screened", lambda *given: calls.append(1) or real(*given))
    for _ in range(2):
        train, queries = crowded(9003, 0.001), crowded(200, 0.001)
        queries[7], queries[9] = 0, torch.nan
        rows = Outputs(head(train), train, labels=torch.arange(9003) % 4)
        fit_all(detectors, Reference(rows, head))
        whole = score_all(detectors, Outputs(head(queries), queries))
        parts = [score_all(detectors, Outputs(head(part), part)) for part in queries.split(50)]
        for name, scores in whole.items():
            expected = torch.cat([part[name] for part in parts])
            torch.testing.assert_close(scores, expected, atol=2e-4, rtol=1e-5, equal_nan=True)
    assert len(calls) == 2


@pytest.mark.parametrize("width", [32, 2048])
def test_no_product_is_further_off_than_the_rounding_allows(width):
    """Rows of one sign, at the largest level throughout, would overflow sums of 8 by 8 bits."""
    signs = torch.tensor([1.0, -1]).repeat(150)[:, None]
    bank = F.normalize(signs * (1 + 0.01 * torch.randn(300, width)))
    screen = screening.Screen(bank, None)
    products, exact, rounded = screen.rounded.multiply(bank[:40])
    expected = (bank - screen.centre).double() @ bank[:40].double().T
    inputs = screen.error * exact.norm(dim=1) + (exact - rounded).norm(dim=1) * 1.01
    allowed = inputs + screen.rounded.rounding + width * 2**-22
    assert ((products - expected).abs() <= allowed).all()
    assert allowed.max() < 0.05


def test_a_screen_that_has_searched_can_be_copied():
    screen, queries = screening.Screen(F.normalize(crowded(9003, 1)), None), torch.eye(WIDTH)
    found, _ = screen.largest(queries, 10)
    assert torch.equal(copy.deepcopy(screen).largest(queries, 10)[0], found)


@pytest.mark.parametrize(("spread", "is_kept"), [(10, True), (0, False)])
def test_a_screen_that_proves_little_is_given_up(spread, is_kept):
    head, features = Head(torch.randn(4, WIDTH), torch.zeros(4)), torch.randn(9003, WIDTH)
    rows = Outputs(head(features), 1 + spread * features, labels=torch.arange(9003) % 4)
    fit_all({"knn": (detector := create("knn", k=5))}, Reference(rows, head))
    for _ in range(2):
        detector.score(Outputs(rows.logits[:200], rows.features[:200]))
        assert (detector._screen is not None) == is_kept

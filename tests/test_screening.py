"""The search with a first pass in bfloat16 finds the neighbours that float64 finds."""

import pytest
import torch
import torch.nn.functional as F

from pvit.detectors import Reference, create, fit_all, neighbours, score_all, screening
from pvit.outputs import Head, Outputs

WIDTH = 24


@pytest.fixture(autouse=True)
def screen_small_banks(monkeypatch):
    monkeypatch.setattr(screening, "LEAST_VALUES", 0)
    monkeypatch.setattr(screening, "PRODUCTS", 400_000)
    monkeypatch.setattr(screening, "has_bfloat16", lambda device: True)
    torch.manual_seed(0)


def crowded(rows, spread):
    """Half are spread out. The others lie within `spread` of one point."""
    features = torch.randn(rows, WIDTH)
    features[::2] = 1 + spread * features[::2]
    return features


@pytest.mark.parametrize("spread", [1, 0.1, 0.001, 0])
@pytest.mark.parametrize("scaled", [False, True])
def test_what_the_screen_calls_proved_is_right(spread, scaled):
    bank, queries = F.normalize(crowded(5003, spread)), F.normalize(crowded(200, spread))
    bank[-1] = queries[1]  # Its nearest is in the rows that fill no group.
    scales = 3 + torch.randn(5003).sign() * 4 if scaled else None
    found, proved = screening.Screen(bank, scales).largest(queries, 10)
    expected = (queries.double() @ bank.double().T * (scales if scaled else 1)).topk(10).values
    torch.testing.assert_close(found[proved].double(), expected[proved], atol=3e-6, rtol=0)
    assert proved.float().mean() > (0.95 if spread == 1 else 0.3)
    assert spread > 0.001 or not proved[::2].any()


def test_large_batches_score_as_small_ones_also_after_another_fit(monkeypatch):
    head = Head(torch.randn(4, WIDTH), torch.zeros(4))
    detectors = {name: create(name, k=k) for name, k in (("knn", 20), ("knn-mean", 3))}
    detectors["nnguide"] = create("nnguide")
    calls, real = [], neighbours._screened
    monkeypatch.setattr(neighbours, "_screened", lambda *given: calls.append(1) or real(*given))
    for _ in range(2):
        train, queries = crowded(5003, 0.001), crowded(200, 0.001)
        queries[7], queries[9] = 0, torch.nan
        rows = Outputs(head(train), train, labels=torch.arange(5003) % 4)
        fit_all(detectors, Reference(rows, head))
        whole = score_all(detectors, Outputs(head(queries), queries))
        parts = [score_all(detectors, Outputs(head(part), part)) for part in queries.split(50)]
        for name, scores in whole.items():
            expected = torch.cat([part[name] for part in parts])
            torch.testing.assert_close(scores, expected, atol=2e-4, rtol=1e-5, equal_nan=True)
    assert len(calls) == 2

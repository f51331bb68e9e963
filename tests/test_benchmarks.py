"""The benchmarks count what they say they count. Nothing here depends on a time."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import precision, profile
from benchmarks.harness import Options
from pvit.hardware import Hardware
from stages import score


def test_the_profile_counts_products_and_attention(monkeypatch):
    monkeypatch.setattr(profile, "_peak", lambda hardware: 1e9)
    tokens, weight = torch.randn(2, 3, 10, 8, requires_grad=True), torch.randn(8, 8)

    def work():
        projected = tokens @ weight
        F.scaled_dot_product_attention(projected, projected, projected).sum().backward()

    figures = profile.measure(work, Hardware.choose("cpu"))
    # Attention takes two products forwards, and five backwards since it repeats the first.
    expected = 2 * (2 * 60 * 8 * 8) + 7 * (2 * 6 * 10 * 10 * 8)
    assert figures["the arithmetic, in TFLOP"] * 1e12 == pytest.approx(expected)
    used = [kind for kind in profile.KINDS if figures[kind]]
    assert used == ["matrix products", "attention", "copies, sums and other operators"]


def test_the_precision_benchmark_starts_from_the_published_figures(
    bundled, loaded, tmp_path, monkeypatch
):
    scores, real = [], precision.auroc
    monkeypatch.setattr(precision, "auroc", lambda *sides: scores.append(sides[1]) or real(*sides))
    options = Options(tmp_path, "cpu", 1, 1, bundled.workspace.bundle)
    alarms, *aurocs = precision.run(options)
    assert alarms[1] == pytest.approx(100 * loaded.manifest.test.alarms / 150, abs=0.7)
    published = {
        row.ood_set: row.auroc for row in score.run(bundled).rows if row.detector == "auto"
    }
    expected = [published["digits"], published["noise"]]
    assert [row[1] for row in aurocs] == pytest.approx(expected, abs=0.05)
    # Rounding moves the scores. Whether that reorders any, and so moves an AUROC, is chance.
    full, _, reduced, _ = scores
    assert 0 < abs(reduced - full).mean() < 0.2 * full.std()
    assert [row[3] for row in aurocs] == [row[2] - row[1] for row in aurocs]

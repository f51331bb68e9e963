"""The benchmarks count what they say they count. Nothing here depends on a time."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
import typer

from benchmarks import changes, gpu, memory, precision, profile
from benchmarks.harness import Options, write_photos
from pvit.errors import PvitError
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
    alarms, *aurocs = islice(precision.run(options), 3)
    assert alarms[0].startswith("torch in bfloat16")
    measured = loaded.manifest.test
    assert alarms[1] == pytest.approx(100 * measured.alarms / measured.images, abs=0.7)
    published = {
        row.ood_set: row.auroc for row in score.run(bundled).rows if row.detector == "auto"
    }
    expected = [published["digits"], published["noise"]]
    assert [row[1] for row in aurocs] == pytest.approx(expected, abs=0.05)
    # Rounding moves the scores. Whether that reorders any, and so moves an AUROC, is chance.
    full, _, reduced, _ = scores
    assert 0 < abs(reduced - full).mean() < 0.2 * full.std()
    assert [row[3] for row in aurocs] == [row[2] - row[1] for row in aurocs]


def test_openvino_keeps_a_bundles_auroc_and_false_alarms(bundled, tmp_path):
    pytest.importorskip("openvino")
    rows = precision.run(Options(tmp_path, "cpu", 1, 1, bundled.workspace.bundle))
    changes = [row[3] for row in islice(rows, 6) if row[0].startswith("openvino in float32")]
    assert changes == pytest.approx([0, 0, 0], abs=0.05)


def test_the_gpu_command_stops_at_its_time_limit_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "SECONDS", 0)
    with pytest.raises(typer.Exit) as ended:
        gpu.main("cpu")
    assert ended.value.exit_code == 1
    out = capsys.readouterr().out
    assert "The `gpu` tests: ran out of time." in out
    assert all(f"| `{name}` | ran out of time |" in out for name in gpu.SCALES)


@pytest.mark.slow
def test_the_gpu_command_prints_a_row_of_every_benchmark(capsys):
    with pytest.raises(typer.Exit) as ended:
        gpu.main("cpu", scale=0.002)
    assert ended.value.exit_code == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line[:3] == "| `"]
    assert {row[0].strip("|` ") for row in rows} == set(gpu.SCALES)
    assert all(float(row[3]) > 0 for row in rows)


def test_changes_takes_read_only_folders_with_subfolders(tmp_path, monkeypatch):
    source, listings = tmp_path / "source", []
    for name in ("a", "b"):
        write_photos(source / "train" / name, 25, (16, 16), classes=5)
        (source / "train" / name / "notes.txt").touch()
        (source / "train" / name).chmod(0o555)

    def count(command, **_):
        if command[1] == "pack":
            folders = sorted((tmp_path / "scratch/images/train").iterdir())
            listings.append([len(list(folder.rglob("*.jpg"))) for folder in folders])

    monkeypatch.setattr(changes, "create", lambda *_: None)
    monkeypatch.setattr(changes, "settle", lambda *_, **__: ())
    monkeypatch.setattr(changes.subprocess, "run", count)
    changes.measure(source, tmp_path / "scratch", (), ())
    assert list(map(sum, listings)) == [49, 50, 49, 49]
    assert listings[3] != listings[2]
    assert len(list(source.rglob("*.jpg"))) == 50
    with pytest.raises(PvitError, match="needs 2 class folders and 50 images"):
        changes.measure(source / "train", tmp_path / "other", (), ())


def test_the_memory_benchmark_scores_its_generated_stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"ROWS": dict.fromkeys(memory.ROWS, 200), "CLASSES": 5, "WIDTH": 16}.items():
        monkeypatch.setattr(memory, name, value)
    memory.score_generated_stores(1)
    assert "dinov2-s,knn,far," in (tmp_path / "results/metrics.csv").read_text()

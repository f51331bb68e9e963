"""`pipeline scan`, `teach` and `calibrate`."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from bundles import close, contents, scores_of

import pvit

EXACT = ("--device=cpu", "--precision=float32")
PAGE = Path(__file__).parents[1] / "docs" / "learning.md"


@pytest.fixture
def run(bundled, cli, tmp_path):
    """Runs a command on the bundle `old` in `tmp_path`, and checks that it stays as it was."""
    old = shutil.copytree(bundled.workspace.bundle, tmp_path / "old")
    before = contents(old)

    def command(name, *arguments, bundle="old"):
        return cli(tmp_path, name, bundle, *arguments, *EXACT)

    yield command
    assert contents(old) == before


def load(folder):
    return pvit.load(folder, "cpu", "float32")


@pytest.mark.parametrize("rate", [{}, {"false_alarm_rate": 0.2}, {"false_discovery_rate": 0.3}])
def test_scan_writes_the_apis_results(run, loaded, images, tmp_path, rate):
    (bad := tmp_path / "bad.png").write_text("no image")
    paths = [*sorted((images / "test/d0").iterdir()), bad, *sorted((images / "noise").iterdir())]
    expected = loaded.scan(paths, **rate)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in rate.items()]
    arguments = ("scan", images / "test/d0", bad, images / "noise", *options)
    assert run(*arguments, "--output", "out.jsonl")[:2] == (0, "")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    found = [(row["path"], row["verdict"], row["group"]) for row in rows]
    assert found == [(each.path, each.verdict, each.group) for each in expected]
    assert [row["score"] or 0 for row in rows] == close([each.score or 0 for each in expected])
    code, out, err = run(*arguments, "--fail-on-unknown")
    assert code == 3
    assert out.splitlines()[0].split()[-2:] == ["group", "path"]
    assert out.splitlines()[-1].split()[-2:] == [str(expected[-1].group), str(paths[-1])]
    assert str(expected.unknown_share) in err
    assert f"(sizes {len(expected.groups[0])}" in err


def test_scan_and_detect_replace_each_others_outputs(run, images, tmp_path):
    for command in ("scan", "detect", "scan"):
        assert run(command, images / "noise/0.png", "--output=v.csv", "--html=v.html")[0] == 0
    header = (tmp_path / "v.csv").read_text().splitlines()[0]
    assert header == "path,class,score,p_value,verdict,error,confidence,group"


def test_teach_reads_folders_archives_and_marks_alike(run, loaded, images, tmp_path):
    for folder, source in (("odd", "noise"), ("sorted/d0", "test/d0"), ("sorted/more", "digits")):
        (tmp_path / folder).mkdir(parents=True)
        for file in sorted((images / source).iterdir())[:5]:
            shutil.copy(file, tmp_path / folder)
    expected = loaded.teach(unknown=tmp_path / "odd", known=tmp_path / "sorted")
    rows = [f"{path},unknown,\n" for path in tmp_path.glob("odd/*")]
    rows += [f"{path},known,{path.parent.name}\n" for path in tmp_path.glob("sorted/*/*")]
    (tmp_path / "marks.csv").write_text("path,mark,class\n" + "".join(rows))
    for name in ("odd", "sorted"):
        shutil.make_archive(tmp_path / name, "zip", tmp_path / name)
    ways = ["--unknown odd --known sorted", "--unknown odd.zip --known sorted.zip"]
    for number, words in enumerate([*ways, "--labels marks.csv"]):
        code, out, _ = run("teach", *words.split(), "--output", f"new/{number}")
        assert code == 0
        assert out.splitlines()[:4] == str(expected.changes).splitlines()[:4]
    assert contents(tmp_path / "new/0") == contents(tmp_path / "new/1")
    assert contents(tmp_path / "new/0") == contents(tmp_path / "new/2")
    new, trial = load(tmp_path / "new/0"), images / "digits"
    assert new.classes == [*loaded.classes, "more"]
    assert scores_of(new.detect(trial)) == close(scores_of(expected.detect(trial)))


def test_teach_does_not_guess_whether_an_archives_only_folder_is_a_class(run, images, tmp_path):
    shutil.copytree(images / "noise", tmp_path / "zebra")
    for name in ("new", "zebra"):
        shutil.make_archive(tmp_path / name, "zip", tmp_path, "zebra")
    code, _, error = run("teach", "--known", "new.zip", "--output", "lost")
    assert code == 1
    assert "lie in 'zebra'" in error
    for source in ("zebra", "zebra.zip"):
        assert run("teach", "--known", source, "--output", f"from/{source}.bundle")[0] == 0
    assert contents(tmp_path / "from/zebra.bundle") == contents(tmp_path / "from/zebra.zip.bundle")


def test_calibrate_writes_the_apis_threshold(run, loaded, images, tmp_path):
    (tmp_path / "new").mkdir()
    code, out, _ = run("calibrate", images / "test/d0", images / "test/d1", "--output", "new")
    expected = loaded.calibrate(sorted(images.glob("test/d[01]/*")))
    assert (code, out) == (0, f"{expected.changes}\n")
    assert load(tmp_path / "new").calibration.tolist() == close(expected.calibration.tolist())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("scan empty --output v.csv --html v.html", "empty holds no images"),
        ("scan a.png --false-discovery-rate 5", "between 0 and 1"),
        ("scan a.png --false-discovery-rate 0.1 --false-alarm-rate 0.1", "not both"),
        ("scan a.png --output marks.csv", "is not overwritten"),
        ("scan a.png --backend other", "auto, torch or openvino"),
        ("teach --output new", "nothing to teach"),
        ("teach --unknown empty --output new", "empty holds no images"),
        ("teach --unknown gone --output new", "Cannot read 'gone'"),
        ("teach --labels marks.csv --output new", "line 2: cannot read 'gone.png'"),
        ("teach --unknown a.png --known a.png --output new", "Keep one mark"),
        ("teach --unknown a.png --output old", "No bundle is changed in place"),
        ("teach --unknown a.png --output old/new", "No bundle is changed in place"),
        ("teach --unknown a.png --output other", "No bundle is changed in place"),
        ("teach --unknown a.png --output marks.csv", "marks.csv exists"),
        ("teach --unknown a.png --output other/new", "No bundle is changed in place"),
        ("teach --unknown a.png --output a.png", "is an input"),
        ("teach --unknown a.png --output a.png/new", "is no folder"),
        ("calibrate empty --output new", "empty holds no images"),
        ("calibrate a.png --output new", "needs at least 19"),
        ("calibrate a.png --output empty/../old", "No bundle is changed in place"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(run, images, tmp_path, words, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "marks.csv").write_text("path,mark\ngone.png,unknown\n")
    shutil.copy(images / "noise/0.png", tmp_path / "a.png")
    shutil.copytree(tmp_path / "old", tmp_path / "other")
    before = contents(tmp_path)
    code, out, error = run(*words.split())
    assert (code, out) == (1, "")
    assert cause in error.splitlines()[-1]
    assert contents(tmp_path) == before


def test_a_new_bundle_stays_out_of_a_workspaces_files(run, bundled, images):
    target = bundled.workspace.priors / "new"
    code, _, error = run("teach", "--unknown", images / "noise", "--output", target)
    assert code == 1
    assert "is kept for the files of the workspace" in error


def test_a_bundle_of_format_1_gets_a_page_and_is_told_to_rebuild(run, images, tmp_path):
    (old,) = Path(__file__).parent.glob("fixtures/*1/**/bundle")
    noise = images / "noise"
    for words in (["scan", noise], ["teach", "--unknown", noise, "--output", "new"]):
        code, out, error = run(*words, bundle=old)
        assert (code, out) == (1, "")
        assert "Rebuild it" in error
    copy = shutil.copytree(old, tmp_path / "copy")
    assert run("detect", noise, "--html", "page.html", bundle=copy)[0] == 0
    assert "<code>--workspace DIR</code>" in (tmp_path / "page.html").read_text("utf-8")


def test_the_manuals_loop_runs(bundled, images, cli, tmp_path):
    root, text = shutil.copytree(bundled.workspace.root, tmp_path / "w"), PAGE.read_text("utf-8")
    folders = {"monday": "noise", "tuesday": "digits", "sample": "test", "cells/train": "train"}
    for name, source in (folders | {"odd": "noise", "sorted": "test"}).items():
        shutil.copytree(images / source, root / name)
    (root / "marks.csv").write_text("path,mark\nmonday/0.png,unknown\n")
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        assert cli(root, *shlex.split(line)[1:])[0] == 0, line
    with (root / "tuesday.csv").open() as stream:
        assert len(list(csv.DictReader(stream))) == 100
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert load(root / "taught-in-python").manifest.taught.unknown > 0

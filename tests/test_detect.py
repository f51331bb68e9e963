"""`pipeline detect`, and each kind of input through it and through the Python API."""

import csv
import html
import json
import os
import re
import shlex
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from bundles import close, examples, paths_of, scores_of
from conftest import posix_only
from PIL import Image
from test_images import GREY, PIXELS, encoded, oriented, rgb

from pvit import inputs

FORMATS = ("PNG", "BMP", "TIFF", "WEBP", "GIF")
NAMES = [
    "a b/é 写真.v1.2.JPG",
    "#1?/$HOME 'x' \"y\".jpeg",
    "[red]x/<script>alert(1)<.png",
    "=1+1/x,y;z.webp",
    "controls/\x1b[2J\x9b\u202e\n.bmp",
    "controls/return\r=1+1.tif",
]


@pytest.fixture
def detect(bundled, cli, tmp_path):
    """Runs the command in `tmp_path`, which is no workspace."""

    def run(*arguments, bundle=bundled.workspace.bundle):
        return cli(tmp_path, "detect", bundle, *arguments, "--device=cpu", "--precision=float32")

    return run


@pytest.fixture
def rows(detect, tmp_path):
    def run(*arguments, code=0):
        assert detect(*arguments, "--output", "out.jsonl")[:2] == (code, "")
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    return run


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def test_the_table_csv_and_json_lines_hold_the_apis_results(detect, rows, loaded, images, tmp_path):
    expected = loaded.detect(sorted((images / "digits").iterdir()), 0.2)
    arguments = (images / "digits", "--false-alarm-rate", 0.2)
    values = [
        [r.path, r.class_name, r.score, r.p_value, r.verdict, None, r.confidence] for r in expected
    ]
    assert [list(row.values()) for row in rows(*arguments)] == values
    detect(*arguments, "--output", "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[0] == "path,class,score,p_value,verdict,error,confidence"
    assert lines[1:] == [",".join(map(str, row)).replace(",None,", ",,") for row in values]
    code, out, err = detect(*arguments)
    header, *table = (line.split() for line in out.splitlines())
    assert (code, header) == (0, ["verdict", "p-value", "score", "class", "confidence", "path"])
    shown = [(r.verdict, r.class_name, f"{r.confidence:.3f}", r.path) for r in expected]
    assert [(row[0], *row[3:]) for row in table] == shown
    unknown = sum(each.verdict == "unknown" for each in expected)
    assert f"100 images: {100 - unknown} known, {unknown} unknown, 0 with an error." in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "out.jsonl"]


def test_the_summary_and_the_exit_code(detect, bundled, loaded, images, tmp_path):
    code, _, err = detect(images / "noise", "--fail-on-unknown")
    assert code == 3
    assert "That is more than a false-alarm rate of 5% explains" in err
    code, _, err = detect(images / "test", "--false-alarm-rate", 0.3)
    assert code == 0
    assert "That is no more than a false-alarm rate of 30% explains" in err
    known = max(loaded.detect(paths_of(bundled, "test")[:9]), key=lambda each: each.score).path
    assert detect(known, "--fail-on-unknown")[0] == 0
    put(tmp_path, {"empty.png": b""})
    assert detect(known, "empty.png", "--fail-on-unknown")[0] == 3


def test_archives_shards_and_lists_score_as_their_folder(rows, bundled, images, tmp_path):
    shutil.copytree(images / "noise", tmp_path / "noise")
    archives = [
        shutil.make_archive(tmp_path / "a", kind, images / "noise") for kind in ("zip", "gztar")
    ]
    (tmp_path / "list.csv").write_text("path\n" + "".join(f"noise/{n}.png\n" for n in range(40)))
    found = rows("noise", *archives, bundled.workspace.shards("ood-noise"), "list.csv")
    assert len(found) == 200
    expected = {Path(row["path"]).name: row["score"] for row in found[:40]}
    assert [row["score"] for row in found] == close([expected[Path(r["path"]).name] for r in found])
    assert found[40]["path"] == f"{archives[0]}/0.png"


def test_a_cut_archive_or_an_empty_folder_fails_after_the_rest(detect, rows, images, tmp_path):
    whole = Path(shutil.make_archive(tmp_path / "cut", "tar", images / "noise"))
    whole.write_bytes(whole.read_bytes()[:5000])
    found = rows("cut.tar", images / "noise", code=1)
    assert (found[0]["path"], found[0]["verdict"]) == ("cut.tar", "error")
    assert "cut short" in found[0]["error"]
    assert len(found) == 41
    put(tmp_path, {"none/README": b"text"})
    code, _, err = detect("none")
    assert (code, err.splitlines()[-1]) == (1, "Error: none holds no images.")


def test_every_kind_of_image_scores_as_its_plain_equivalent(rows, loaded, tmp_path):
    palette, clear = Image.fromarray(PIXELS).quantize(16), np.dstack([PIXELS, 255 * (GREY > 99)])
    red = np.full((8, 8, 3), (255, 0, 0), np.uint8)
    pairs = {
        **{f"{k}.{k.lower()}": (encoded(PIXELS, k, lossless=True), PIXELS) for k in FORMATS},
        "png-named.JPEG": (encoded(PIXELS), PIXELS),
        "grey.png": (encoded(GREY), rgb(GREY)),
        "palette.png": (encoded(palette), np.asarray(palette.convert("RGB"))),
        "cmyk.tif": (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF"), red),
        "deep.png": (encoded(GREY.astype(np.uint16) * 257), rgb(GREY)),
        "deep.tif": (encoded(GREY.astype(np.uint16) * 257, "TIFF"), rgb(GREY)),
        "clear.png": (encoded(clear.astype(np.uint8)), np.where(clear[..., 3:], PIXELS, 255)),
        "turned.png": (encoded(np.rot90(PIXELS), exif=oriented(6)), PIXELS),
        "dot.png": (encoded(red[:1, :1]), red),
        "strip.png": (encoded(np.tile(red[:3], (1, 1250, 1))), red),
    }
    names = sorted(pairs)
    put(tmp_path / "in", {name: pairs[name][0] for name in names})
    expected = close(scores_of(loaded.detect([pairs[name][1] for name in names])))
    assert [row["score"] for row in rows("in")] == expected
    paths = [tmp_path / "in" / name for name in names]
    for forms in (paths, map(Path.read_bytes, paths), map(Image.open, paths)):
        assert scores_of(loaded.detect(forms)) == expected


@posix_only
def test_a_bad_image_is_an_error_row_and_the_rest_go_on(detect, rows, loaded, tmp_path):
    sound = encoded(PIXELS)
    header = b"IHDR" + struct.pack(">II", 20_000, 10_001) + sound[24:29]
    bad = {
        "empty file": b"",
        "not an image": b"<html>404</html>",
        "truncated": encoded(PIXELS, "JPEG")[:-20],
        "float or 32-bit": encoded(GREY.astype(np.float32), "TIFF"),
        "200 megapixels": sound[:12] + header + struct.pack(">I", zlib.crc32(header)) + sound[33:],
    }
    put(tmp_path / "in", {f"{n}-bad.png": data for n, data in enumerate(bad.values())})
    put(tmp_path / "in", {f"{n}-good.png": sound for n in range(6)})
    (tmp_path / "in" / "5-bad.png").symlink_to("gone")
    results = loaded.detect(sorted((tmp_path / "in").iterdir()))
    for found in (rows("in"), [vars(each) for each in results]):
        for row, cause in zip(found[::2], [*bad, "No such file"], strict=True):
            assert (row["verdict"], row["score"], row["p_value"]) == ("error", None, None)
            assert cause in row["error"]
        assert [row["score"] for row in found[1::2]] == close([loaded.detect(sound).score] * 6)
    _, out, err = detect("in/0-bad.png", "--html", "page.html")
    assert re.search(r"\nerror +in/0-bad.png  \(empty file\)", out)
    assert err == "1 image: 0 known, 0 unknown, 1 with an error.\n"
    assert "<td>in/0-bad.png</td><td>empty file</td>" in (tmp_path / "page.html").read_text("utf-8")


@posix_only
def test_litter_is_passed_over_and_links_are_read_once(rows, tmp_path):
    litter = [".DS_Store", "Thumbs.db", "._a.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.png"]
    put(tmp_path / "in", dict.fromkeys([*litter, "README", "deep/er/a.png"], encoded(PIXELS)))
    put(tmp_path, {"outside/b.png": encoded(PIXELS)})
    (tmp_path / "in" / "deep" / "loop").symlink_to(tmp_path / "in")
    (tmp_path / "in" / "linked").symlink_to(tmp_path / "outside")
    assert [row["path"] for row in rows("in")] == ["in/deep/er/a.png", "in/linked/b.png"]


@posix_only
def test_names_stay_text_in_every_output(detect, rows, loaded, images, tmp_path):
    put(tmp_path, dict.fromkeys(NAMES, (images / "noise" / "0.png").read_bytes()))
    assert [row["path"] for row in rows(*NAMES)] == NAMES
    paths = [str(tmp_path / name) for name in NAMES]
    assert [(r.path, r.verdict) for r in loaded.detect(paths)] == [(p, "unknown") for p in paths]
    _, out, _ = detect(*NAMES, "--html", "page.html")
    lines = out.split("\n")[1:-1]
    assert len(lines) == len(NAMES)
    assert all(map(str.isprintable, lines))
    assert all(map(str.endswith, lines[:4], NAMES))
    page = (tmp_path / "page.html").read_bytes().decode()
    assert "<script>alert" not in page
    assert all(name in html.unescape(page) for name in NAMES)
    detect(*NAMES, "--output", "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as stream:
        written = [row["path"] for row in csv.DictReader(stream)]
    assert written == [name.replace("=1+1/", "'=1+1/") for name in NAMES]
    put(tmp_path, {os.fsdecode(b"latin/\xe9.png"): encoded(PIXELS)})
    assert rows("latin")[0]["path"] == r"latin/\xe9.png"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.png", "gone\x1b.png"], r"Cannot read 'gone\x1b.png': "),
        (["a.png", ""], "Cannot read '': "),
        (["a.png", "--false-alarm-rate", "5"], "between 0 and 1"),
        (["a.png", "--output", "a.png"], "must end in .csv or .jsonl"),
        (["a.png", "--html", "a.png"], "must end in .html"),
        (["list.csv", "--output", "list.csv"], "is not overwritten"),
        (["list.csv", "--html", "image.html"], "is not overwritten"),
        (["a.png", "--workspace", "."], "give --html"),
        (["a.png", "--train", "."], "give --html"),
        (["a.png", "--train", "gone", "--html", "new.html"], "Cannot read 'gone'"),
        (["a.png", "--output", "list.csv"], "is not overwritten"),
        (["a.png", "--output", "new.csv"], "is no bundle"),
    ],
)
def test_faults_are_found_before_the_bundle_loads(detect, tmp_path, arguments, cause):
    files = dict.fromkeys(["a.png", "image.html"], encoded(PIXELS))
    put(tmp_path, files := files | {"list.csv": b"path\nimage.html\n"})
    code, out, err = detect(*arguments, bundle="missing")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_large_files_make_small_batches(monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_BYTES", 100)
    found = inputs.batches([b"x" * 60] * 4 + [b"x"] * 7, 5)
    assert [len(batch) for batch in found] == [2, 2, 5, 2]


def test_the_manuals_examples_run(workspace, images, cli):
    root = workspace.workspace.root
    shutil.copytree(images / "noise", root / "new")
    Image.fromarray(PIXELS).save(root / "photo.jpg")
    for line in "".join(examples("sh", onnx=False)).splitlines():
        assert cli(root, *shlex.split(line)[1:])[0] == 0, line
    (example,), names = examples("python", onnx=False), {}
    exec(example, names)
    with (root / "verdicts.csv").open() as stream:
        flagged = [row["path"] for row in csv.DictReader(stream) if row["verdict"] == "unknown"]
    assert names["unknown"] == flagged != []

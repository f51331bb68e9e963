"""Folders as users bring them, through the command line and the Python API."""

import csv
import shutil
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
from conftest import posix_only
from PIL import Image
from test_sources import write_archive, write_folder

from pvit.errors import PvitError
from pvit.names import check_spellings, export_splits
from stages import params
from stages.common.splits import open_splits, pack_settings

HEIC = Path(__file__).parent / "data" / "turned.heic"
DICOM = bytes(128) + b"DICM" + bytes(40)


@pytest.fixture
def lay_out(images, tmp_path):
    """`lay_out(name, {folder: count})` writes distinct digits as a folder, a zip or a tar."""
    unused = iter(sorted(images.glob("t*/*/*.png")))

    def lay_out(name, counts):
        files = {
            f"{folder}/{number}.png": next(unused).read_bytes()
            for folder, count in counts.items()
            for number in range(count)
        }
        (write_archive if "." in name else write_folder)(tmp_path / name, files)

    return lay_out


def packed(cli, folder, *arguments):
    """The splits after `init` and `pack`, and what `pack` said."""
    assert cli(folder, "init", "w", *arguments, "--set", "bundle.false_alarm_rate=0.3")[0] == 0
    code, _, said = cli(folder / "w", "pack")
    assert code == 0, said
    return open_splits(params.load(folder / "w")), said


def paths_in(splits, *names):
    shards = [shard for name in names for shard in splits[name].shards]
    return [path for shard in shards for path in shard.index().paths]


def export(*parts):
    return {f"{part}/{name}": 20 for part in parts for name in ("cat", "dog")}


def test_an_export_is_read_as_its_splits(cli, lay_out, tmp_path):
    lay_out("export", export("Train", "VALID", "test"))
    splits, _ = packed(cli, tmp_path, "--train", "export")
    assert splits["train"].classes == ["cat", "dog"]
    assert {Path(path).parts[2] for path in paths_in(splits, "test")} == {"test"}
    known = paths_in(splits, "train", "val", "calibration")
    assert (len(known), {Path(path).parts[2] for path in known}) == (80, {"Train", "VALID"})


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "validation"], {"train": ["train"], "test": ["validation"]}),
        (["test_set", "training_set"], {"train": ["training_set"], "test": ["test_set"]}),
        (["train", "car"], None),
        (["valid", "invalid"], None),
        (["train", "test", "car", "bus", "boat"], None),
    ],
)
def test_classes_are_not_taken_for_splits(folders, expected):
    assert export_splits(folders) == expected


@pytest.mark.parametrize(
    ("name", "parts", "command"),
    [
        ("e.zip", ["top/train", "top/val"], "--train FOLDER/train --test FOLDER/val"),
        ("e.tar.gz", ["train", "test"], "--train FOLDER/train --test FOLDER/test"),
        ("my e", ["train", "test", "extra"], "--train 'my e/train' --test 'my e/test'"),
    ],
)
def test_init_refuses_other_exports_with_the_command(cli, lay_out, tmp_path, name, parts, command):
    lay_out(name, export(*parts))
    code, _, error = cli(tmp_path, "init", "w", "--train", name)
    assert code == 1
    assert command in error
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(("name", "top"), [("e", "e"), ("e.zip", "FOLDER")])
def test_pack_refuses_an_export_with_the_setting(cli, lay_out, tmp_path, name, top):
    lay_out(name, export("train", "valid", "test"))
    (tmp_path / "params.yaml").write_text(f"data: {{id: {{train: {name}}}, class_depth: 2}}")
    code, _, error = cli(tmp_path, "pack")
    assert code == 1
    assert f'{{"train": ["{top}/train", "{top}/valid"], "test": "{top}/test"}}' in error


@pytest.mark.parametrize("suffix", ["", ".zip", ".tar"])
def test_the_depth_of_classes_is_a_setting(cli, lay_out, tmp_path, suffix):
    folders = ["Fruit/Apple/Gala", "Fruit/Apple/Fuji/2024", "Fruit/Kiwi", "Veg/Leek"]
    lay_out(f"train{suffix}", dict.fromkeys(folders, 20))
    lay_out(f"test{suffix}", dict.fromkeys(folders, 3))
    sources = ["--train", f"train{suffix}", "--test", f"test{suffix}"]
    splits, said = packed(cli, tmp_path, *sources, "--set", "data.class_depth=3")
    classes = ["Fruit/Apple/Fuji", "Fruit/Apple/Gala", "Fruit/Kiwi", "Veg/Leek"]
    assert splits["train"].classes == splits["test"].classes == classes
    assert ", ".join(map(repr, classes)) in said
    assert "'Fruit', 'Veg'." in cli(tmp_path / "w", "pack", "--set", "data.class_depth=1")[2]


def test_several_paths_are_all_read(cli, lay_out, tmp_path):
    lay_out("a", {"cat": 30, "dog": 20})
    lay_out("b.zip", {"dog": 10, "owl": 30})
    lay_out("t1", {"cat": 2})
    lay_out("t2", {"owl": 3})
    sources = ["--set", "data.id={train: [a, b.zip, ./a], test: [t1, t2]}"]
    splits, _ = packed(cli, tmp_path, *sources)
    assert splits["train"].classes == ["cat", "dog", "owl"]
    assert len(paths_in(splits, "train", "val", "calibration")) == 90
    assert splits["test"].rows == 5
    shutil.rmtree(tmp_path / "t2" / "owl")
    assert "../t2 holds no images" in cli(tmp_path / "w", "pack")[2]


def test_one_path_at_depth_one_keeps_the_settings_of_older_shards(tmp_path):
    for path in ("a", ["a"]):
        config = params.validate({"data": {"id": {"test": path}}}, tmp_path)
        assert pack_settings(config, "test") == {"path": "a", "shard_size": 256}


@pytest.mark.parametrize(
    "names",
    [
        ("forest", "FOREST"),
        ("forest", "forest."),
        ("forest", "forest "),
        ("forest", "for\u200best"),
        ("sea lion", "Sea_Lion"),
        ("Fruit/Kiwi", "fruit./Kiwi"),
        ("forest", "forest\0"),
        ("OK", "ok"),
    ],
)
def test_two_spellings_of_a_class_are_named(names):
    with pytest.raises(PvitError) as refused:
        check_spellings([*names, "other"], "here")
    assert all(repr(name) in str(refused.value) for name in names)


def test_signs_digits_and_lone_letters_tell_classes_apart(cli, lay_out, tmp_path):
    names = ["C", "C+", "C++", "C#", "A+", "A-", "1.0", "10", "1-0", "0.5", "-0.5", "a"]
    lay_out("train", dict.fromkeys(names, 10))
    assert packed(cli, tmp_path, "--train", "train")[0]["train"].classes == sorted(names)
    check_spellings(["a", "A", ".", ","], "here")


@pytest.mark.parametrize("where", ["train", "test"])
def test_pack_refuses_two_spellings(cli, lay_out, tmp_path, where):
    lay_out("a", {"forest": 100, "sea": 100})
    lay_out("b", {"FOREST": 5})
    sources = "{train: [a, b]}" if where == "train" else "{train: a, test: b}"
    (tmp_path / "params.yaml").write_text(f"data: {{id: {sources}}}")
    code, _, error = cli(tmp_path, "pack")
    assert code == 1
    assert "'FOREST' and 'forest'" in error


def test_a_copied_project_reads_its_own_files(cli, lay_out, tmp_path):
    (tmp_path / "old").mkdir()
    lay_out("old/train", {"cat": 30, "dog": 30})
    old, new = tmp_path / "old", tmp_path / "new"
    files = {"lists/x.txt": b"../odd/1.png -1\n", "odd/1.png": HEIC.read_bytes()}
    write_folder(old, files | dict.fromkeys(["net.py", "net.pt", "names.txt"], b""))
    prior = ["--prior", "p=factory/net.py:make@net.pt", "--set", "priors.p.classes=names.txt"]
    packed(cli, old, "--train", "train", "--ood", "x=lists/x.txt", *prior)
    assert '"../odd"' in (old / "w/dvc.yaml").read_text()
    for name in ("params.yaml", "dvc.yaml"):
        assert str(tmp_path) not in (old / "w" / name).read_text()
    shutil.copytree(old, new)
    lay_out("new/train", {"owl": 30})
    assert "'cat', 'dog', 'owl'" in cli(new / "w", "pack")[2]


@posix_only
def test_an_absolute_path_stays_absolute_and_a_link_stays_a_link(cli, tmp_path):
    write_folder(tmp_path, {"disk/train/a/1.png": b""})
    (tmp_path / "data").symlink_to(tmp_path / "disk")
    cli(tmp_path, "init", "w", "--train", "data/train", "--test", tmp_path / "disk/train")
    expected = {"train": "../data/train", "test": str(tmp_path / "disk/train")}
    assert params.load(tmp_path / "w").data.id == expected


@pytest.fixture
def mixed(images, tmp_path):
    """Five images, three that cannot be decoded, and three other files."""
    image = Image.open(min((images / "noise").iterdir()))
    files = {"d.heic": HEIC.read_bytes(), "e.dcm": DICOM, "1.2.840.5": DICOM, ".hidden": b"x"}
    folder = write_folder(tmp_path / "mixed", files)
    write_folder(folder, {"LICENSE": b"BMW", "notes.txt": b"x", "sub/clip.mp4": b"x"})
    kinds = {"a.jp2": "JPEG2000", "b.TGA": "TGA", "c": "JPEG", "sub/g.jpg_large": "JPEG"}
    for name, kind in (kinds | {"f.NEF": "TIFF"}).items():
        image.save(folder / name, kind)
    return folder


MIXED = ["1.2.840.5", "a.jp2", "b.TGA", "c", "d.heic", "e.dcm", "f.NEF", "sub/g.jpg_large"]
ERRORS = {"1.2.840.5": "DICOM", "e.dcm": "DICOM", "f.NEF": "camera raw"}


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_no_file_is_passed_over_in_silence(cli, bundled, mixed, tmp_path, archive):
    source = shutil.make_archive(str(mixed), archive, mixed) if archive else mixed
    said = cli(tmp_path, "detect", bundled.workspace.bundle, source, "--output", "v.csv")[2]
    with (tmp_path / "v.csv").open(encoding="utf-8-sig") as stream:
        rows = {row["path"].removeprefix(f"{source}/"): row for row in csv.DictReader(stream)}
    assert sorted(rows) == MIXED
    assert {name for name, row in rows.items() if row["verdict"] == "error"} == set(ERRORS)
    assert all(cause in rows[name]["error"] for name, cause in ERRORS.items())
    assert "Passed over 3 files" in said

    splits, said = packed(cli, tmp_path, "--test", source, "--set", "data.max_unreadable=0.5")
    assert splits["test"].rows == 5
    assert "3 unreadable" in said
    assert "passed over 3 files" in said


def test_the_api_takes_a_folder(loaded, mixed, tmp_path):
    for folder in (mixed, str(mixed)):
        results = loaded.detect(folder)
        assert [each.path for each in results] == [str(mixed / name) for name in MIXED]
        assert [each.verdict == "error" for each in results] == [name in ERRORS for name in MIXED]
    assert results == loaded.detect([mixed / name for name in MIXED])
    (tmp_path / "empty").mkdir()
    assert loaded.detect(tmp_path / "empty") == []
    assert loaded.detect("").verdict == "error"


def test_the_api_takes_an_array_or_a_column_of_paths(loaded, images):
    paths = [str(path) for path in sorted((images / "digits").iterdir())[:3]]
    expected = loaded.detect(paths)
    for dtype in (str, object, np.dtypes.StringDType()):
        assert loaded.detect(np.array(paths, dtype)) == expected
    assert loaded.detect(np.array(paths)[:, None]) == loaded.detect(UserList(paths)) == expected
    assert loaded.detect(np.array(paths[0])) == loaded.detect(paths[0])
    assert loaded.detect(np.array([paths[0], np.nan], object))[1].verdict == "error"
    table = UserList(["path"])
    table.columns = ["path"]
    with pytest.raises(PvitError, match="not the whole table"):
        loaded.detect(table)

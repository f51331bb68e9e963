import gzip
import io
import json
import os
import tarfile
import zipfile

import pytest
from conftest import posix_only, read_source

from pvit.errors import PvitError
from stores.sources import Item, Location, archive, open_source

IMAGES = {
    'café $HOME/it\'s "a" #1?.v2.JPG': b"1",
    "café $HOME/sub/deep.webp": b"2",
    "loose.png": b"3",
    "猫/a.bmp": b"4",
    "猫/b.gif": b"5",
    "猫/c.jpeg": b"6",
    "猫/d.tif": b"7",
}
LABELS = ["café $HOME"] * 2 + [None] + ["猫"] * 4
CLUTTER = dict.fromkeys(
    [
        ".DS_Store",
        "README.md",
        "猫/Thumbs.db",
        "猫/._a.bmp",
        "__MACOSX/猫/a.bmp",
        ".ipynb_checkpoints/a.png",
    ],
    b"x",
)


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for name, data in files.items():
                out.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as out:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            out.addfile(header, io.BytesIO(data))
    return path


def expected(prefix):
    rows = zip(IMAGES.items(), LABELS, strict=True)
    return [Item(f"{prefix}{name}", label, data) for (name, data), label in rows]


def watched_paths(path, root):
    return open_source(Location(path, str(path), root)).watched()


def labelled(path, root=None):
    return [(item.label, item.data) for item in read_source(path, root=root)]


def test_a_folder_gives_its_images_and_no_clutter(tmp_path):
    folder = write_folder(tmp_path / "my [data] #1", CLUTTER | IMAGES)
    assert list(read_source(folder, "./shown/")) == expected("./shown/")
    assert watched_paths(folder, None) == []


def test_a_single_file_and_a_missing_source(tmp_path):
    write_folder(tmp_path, {"scan": b"1"})
    assert list(read_source(tmp_path / "scan", "scan")) == [Item("scan", None, b"1")]
    with pytest.raises(PvitError, match="Cannot read typo: No such file"):
        read_source(tmp_path / "typo", "typo")


@posix_only
def test_linked_folders_are_read_once_and_loops_end(tmp_path):
    write_folder(tmp_path, {"in/a/1.png": b"a", "in/b/1.png": b"b", "far/c/1.png": b"c"})
    links = {"a/loop": "in", "a/up": ".", "a/peer": "in/b", "c": "far/c", "c/up": "far"}
    for name, target in (links | {"c2": "far/c"}).items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    assert labelled(tmp_path / "in") == [("a", b"a"), ("b", b"b"), ("c", b"c")]


def test_files_that_cannot_be_read_are_items_with_an_error(tmp_path):
    (tmp_path / "dead.png").symlink_to("gone.png")
    os.mkfifo(tmp_path / "pipe.png")
    errors = [item.error for item in read_source(tmp_path)]
    assert errors == ["No such file or directory", "not a regular file"]


def test_names_become_valid_text_with_one_spelling_of_a_class(tmp_path):
    files = {"cafe\u0301/1.png": b"1", os.fsdecode(b"\xe9t\xe9/\xff.png"): b"2"}
    for path in (write_folder(tmp_path / "in", files), write_archive(tmp_path / "in.tar", files)):
        assert list(read_source(path, "in")) == [
            Item("in/cafe\u0301/1.png", "caf\u00e9", b"1"),
            Item(r"in/\xe9t\xe9/\xff.png", r"\xe9t\xe9", b"2"),
        ]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize("top", ["", "./", "top/", "data/top/"])
def test_an_archive_equals_its_folder(tmp_path, name, top):
    files = CLUTTER | {top + member: data for member, data in IMAGES.items()}
    items = list(read_source(write_archive(tmp_path / name, files), name))
    assert items == expected(f"{name}/{top.removeprefix('./')}")


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_an_archive_writes_nothing_whatever_its_names(tmp_path, name):
    (tmp_path / "in").mkdir()
    path = write_archive(tmp_path / "in" / name, {"../1.png": b"1", f"{tmp_path}/2.png": b"2"})
    assert [item.data for item in read_source(path)] == [b"1", b"2"]
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "in", path]


def test_a_link_in_a_tar_is_not_followed(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as out:
        header = tarfile.TarInfo("link.png")
        header.type, header.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tar")
        out.addfile(header)
    [item] = read_source(tmp_path / "a.tar")
    assert item.data == b""
    assert "link" in item.error


@pytest.mark.parametrize(
    ("name", "length"),
    [("a.tar", n) for n in (0, 1024, 1100, 1536)] + [("a.tar.gz", -4), ("a.zip", -30)],
)
def test_a_cut_archive_is_an_error_and_not_fewer_images(tmp_path, name, length):
    path = write_archive(tmp_path / name, {"a/1.png": b"1", "b/2.png": b"2"})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(PvitError, match="cut short"):
        list(read_source(path))


@pytest.mark.parametrize(("kind", "fault"), [(b"0", "expands past"), (b"x", "damaged")])
def test_a_tar_bomb_is_refused_from_its_header(tmp_path, kind, fault):
    header = tarfile.TarInfo("bomb.png")
    header.size, header.type = 2**32, kind
    (tmp_path / "a.tgz").write_bytes(gzip.compress(header.tobuf() + bytes(4096)))
    with pytest.raises(PvitError, match=fault):
        list(read_source(tmp_path / "a.tgz"))


def test_a_large_or_damaged_zip_member_is_an_item_with_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_FILE_BYTES", 8)
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as out:
        for name, data in {"1.png": b"x" * 9, "2.png": b"sound", "3.png": b"3"}.items():
            out.writestr(name, data)
    path.write_bytes(path.read_bytes().replace(b"sound", b"found"))
    large, damaged, sound = read_source(path)
    assert ("limit" in large.error, "damaged" in damaged.error, sound.data) == (True, True, b"3")


def test_foreign_shards_are_grouped_and_nothing_in_them_is_decoded(tmp_path):
    folder = tmp_path / "pipe:x #1?"
    folder.mkdir()
    first = {"s/0.cls": b"12\n", "s/0.jpg": b"a", "s/0.pkl": b"no pickle"}
    write_archive(folder / "0.tar", first | {"s/1.png": b"b", "s/1.cls": b"-1"})
    second = {"2.jpg": b"c", "2.json": json.dumps({"label": "owl"}).encode()}
    write_archive(folder / "1.tar", second | {"3.jpg": b"d", "3.json": b"{"})
    assert list(read_source(folder, "in")) == [
        Item("in/0.tar/s/0.jpg", "12", b"a"),
        Item("in/0.tar/s/1.png", None, b"b"),
        Item("in/1.tar/2.jpg", "owl", b"c"),
        Item("in/1.tar/3.jpg", None, b"", "its .cls or .json member is damaged"),
    ]
    assert labelled(folder / "0.tar") == [("12", b"a"), (None, b"b")]


def test_class_folders_with_sidecars_are_no_shard(tmp_path):
    files = {"a/1.jpg": b"1", "a/1.json": b"{}", "b/1.jpg": b"2", "b/1.json": b"{}"}
    assert labelled(write_archive(tmp_path / "a.tar", files)) == [("a", b"1"), ("b", b"2")]


@pytest.fixture
def listed(tmp_path):
    write_folder(tmp_path, {"img/a b.png": b"1", "img/é.png": b"2"})

    def listed(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return listed


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a b.png,cat\nimg/é.png,7",
        "\ufeffPath;LABEL\r\n\r\nimg\\a b.png;cat\r\n;\r\nimg\\é.png;7\r\n",
        'sep=;\nid;Class Name;File name\n0;"cat";"img/a b.png"\n1;7.0;img/é.png\n',
        "My images\n\npath\tlabel\t\nimg/a b.png \t cat\t\nimg/é.png\t7\t\n",
        "img/a b.png, cat\rimg/é.png, 7\r",
    ],
)
def test_a_csv_as_spreadsheets_save_it(listed, text):
    assert list(read_source(listed("a.csv", text), "lists/a.csv")) == [
        Item("lists/img/a b.png", "cat", b"1"),
        Item("lists/img/é.png", "7", b"2"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.csv", "x,y\n1,2\n", "no column of image paths"),
        ("a.csv", "a.png,cat,0\nb.png,cat\n", "line 2 has fewer cells than the first row"),
        ("a.csv", "a.png,cat\nb.png,cat, tabby\n", "line 2 has more than 2 cells"),
        ("a.csv", "photo,site,kind\na.png,north,cat\n", "names no column of image paths"),
        ("a.txt", "a.png, cat, 0\n", "line 1: expected a path and an integer"),
        ("a.txt", "scan, 0, 0\n", "line 1: expected a path and an integer"),
        ("a.csv", "path,label\n,cat\n", "line 2 has no path"),
        ("a.csv", "path,label\na.png,cat, tabby\n", "line 2 has more than 2 cells"),
        ("a.csv", 'path,label\na.png,"cat\nb.png,dog\n', "quote left open"),
        ("a.csv", "path,label\n".encode("utf-16"), "not UTF-8"),
        ("a.txt", "a.png 1\nb.png cat\n", "line 2: expected a path and an integer"),
        pytest.param("a.txt", "a" * 100_001, "line past the limit", id="long line"),
    ],
)
def test_a_bad_list_names_the_cause(listed, name, text, fault):
    with pytest.raises(PvitError, match=fault):
        list(read_source(listed(name, text)))


def test_an_openood_list_with_spaces_ood_labels_and_a_root(listed, tmp_path):
    path = listed("a.txt", "a b.png 12\r\n\né.png -1\ngone.png 0\n")
    root = tmp_path / "img"
    assert list(read_source(path, root=root)) == [
        Item(f"{root}/a b.png", "12", b"1"),
        Item(f"{root}/é.png", None, b"2"),
        Item(f"{root}/gone.png", "0", b"", "No such file or directory"),
    ]


@pytest.mark.parametrize(
    ("name", "gap"),
    [("a.csv", ", "), ("a.csv", ";"), ("a.tsv", "\t")]
    + [("a.txt", gap) for gap in (", ", ",", ";", " ", "\t")],
)
def test_without_a_header_the_second_column_is_the_class(listed, name, gap):
    rows = [("img/a b.png", "3", "0"), ("img/é.png", "12", "1")]
    path = listed(name, "".join(gap.join(row) + "\n" for row in rows))
    assert labelled(path) == [("3", b"1"), ("12", b"2")]


@pytest.mark.parametrize(
    "header", ["group", "Group_ID", "patient", "Patient ID", "video", "lot-no"]
)
def test_a_list_names_groups(listed, header):
    cells = ["p 1", "7.0", "7", "", "NA"]
    text = f"{header},path,label\n" + "".join(f"{cell},img/é.png,cat\n" for cell in cells)
    groups = [item.group for item in read_source(listed("a.csv", text))]
    assert groups == ["p 1", "7", "7", None, None]


def test_the_column_named_group_goes_before_the_others(listed):
    [item] = read_source(listed("a.csv", "path,video,group\nimg/é.png,v,g\n"))
    assert (item.label, item.group) == (None, "g")


def test_a_shard_keeps_its_groups(tmp_path):
    notes = [{"group": "p1"}, {"group": 0}, {"group": None}, {}]
    files = {}
    for key, note in enumerate(notes):
        note |= {"path": "a.png", "class_name": "cat"}
        files |= {f"{key}.png": b"1", f"{key}.json": json.dumps(note).encode()}
    items = read_source(write_archive(tmp_path / "0.tar", files))
    assert [item.group for item in items] == ["p1", "0", None, None]


def test_watched_paths_are_few(listed, tmp_path):
    path = listed("a.txt", "img/x/1.png 0\nimg/y/2.png 1\n3.png 1\n../far/z/4.png 1\n")
    assert set(watched_paths(path, None)) == {
        tmp_path / "img",
        tmp_path / "3.png",
        tmp_path.parent / "far",
    }
    flat = listed("b.txt", "".join(f"{n}.png 0\n" for n in range(100)))
    assert watched_paths(flat, tmp_path / "img") == [tmp_path / "img"]

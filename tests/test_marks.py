"""The CSV of marks, as the page writes it and as people and spreadsheets save it again."""

import os
import shutil

import pytest
from conftest import posix_only

from pvit import PvitError
from pvit.bundle.marks import Marks, image_digest, read_marks

CLASSES = ["Red cell", "007", "=sum", "é"]
HEADER = "path,mark,class\n"
CLEAN = HEADER + "a.png,unknown,\nin/b.png,known,Red cell\n'-c.png,known,'=sum\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "in/b.png", "-c.png", "é,;.png"):
        (tmp_path / name).write_bytes(name.encode())

    def run(text, encoding="utf-8"):
        (tmp_path / "marks.csv").write_bytes(text.encode(encoding))
        return read_marks(tmp_path / "marks.csv", CLASSES)

    return run


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("'", ""),
        CLEAN.replace("in/", "in\\"),
        CLEAN.replace("Red cell", "RED_CELL").replace("known", "Known").replace("mark", "MARK"),
        "My marks,,\n\n" + CLEAN.replace("\n", ",,\n,,\n") + CLEAN,
        CLEAN + "gone.png,,\n",
        "Class,Note,Path,Verdict\n007,odd,a.png,unknown\nRed cell,,in/b.png,known\n"
        "=sum,,-c.png,known\n,,bad.png,error\n",
    ],
)
def test_a_table_that_was_saved_again_gives_the_same_marks(read, tmp_path, text):
    known = {"Red cell": [tmp_path / "in/b.png"], "=sum": [tmp_path / "-c.png"]}
    assert read(text) == Marks([tmp_path / "a.png"], known)


@pytest.mark.parametrize(
    ("written", "name"),
    [("7", "007"), ("7.0", "007"), ("e\u0301", "é"), ("White cell", "White cell"), ("", None)],
)
def test_a_class_is_the_bundles_or_new_or_not_given(read, tmp_path, written, name):
    text = f'{HEADER}"e\u0301,;.png",known,{written}\n'
    assert read(text).known == {name: [tmp_path / "é,;.png"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is no table of marks"),
        ("a.png,unknown\n", "is no table of marks"),
        (HEADER + "a.png,,\n", "marks no image"),
        (HEADER + "a.png,unknwon,\n", "line 2: 'unknwon' is no mark"),
        ("path,label\na.png,Red cell\n", "goes in the column `class`"),
        (HEADER + ",unknown,\n", "line 2 has no path"),
        (HEADER + "a.png,known,red,cell\n", "line 2 has more than 3 cells"),
        (HEADER + 'a.png,known,"é\nin/b.png,unknown,\n', "is not valid CSV"),
        (CLEAN + "./a.png,known,é\n", r"as unknown in line 2, and as known \('é'\) in line 5"),
        (CLEAN + "in/b.png,known,é\n", r"\('Red cell'\) in line 3, and as known \('é'\)"),
        (HEADER + "a.png,known,New\nin/b.png,known,new\n", "two spellings of one class"),
        (CLEAN + "x.png,unknown,\ny.png,unknown,\n", r"line 5 \(and 1 more\): cannot read 'x.png'"),
        (HEADER + "a.png/0.png,unknown,\n", "inside an archive. Unpack"),
    ],
)
def test_a_wrong_table_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(PvitError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(read, encoding):
    with pytest.raises(PvitError, match="Save it as UTF-8"):
        read(HEADER + "a.png,known,é\n", encoding)


def test_a_class_that_could_be_two_is_refused(read, tmp_path):
    read(HEADER + "a.png,known,1.0\n")
    with pytest.raises(PvitError, match="could be '01' or '001'"):
        read_marks(tmp_path / "marks.csv", ["01", "001"])


def test_a_moved_image_is_found_by_its_digest_and_a_replaced_one_is_refused(read, tmp_path):
    text = (
        f"path,mark,digest\n{tmp_path / 'in/b.png'},unknown,{image_digest(b'in/b.png').upper()}\n"
    )
    assert read(text).unknown == [tmp_path / "in/b.png"]
    shutil.move(tmp_path / "in", tmp_path / "old")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/b.png").write_bytes(b"today's image")
    assert read(text).unknown == [tmp_path / "old/b.png"]
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(PvitError, match="no longer the image that was marked"):
        read(text)
    shutil.rmtree(tmp_path / "in")
    with pytest.raises(PvitError, match="put the CSV in their folder"):
        read(text)


def test_a_relative_path_may_start_at_the_current_folder(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "in")
    assert read(HEADER + "b.png,unknown,\n").unknown == [tmp_path / "in/b.png"]


@posix_only
def test_a_name_that_is_not_utf8(read, tmp_path):
    (file := tmp_path / os.fsdecode(b"\xe9.png")).write_bytes(b"image")
    assert read(HEADER + "\\xe9.png,unknown,\n").unknown == [file]

"""Packing again decodes and aligns only what is new, and gives the bytes of a first run."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image, ImageOps
from test_copies import configure, save, write_scenes

from benchmarks import changes
from pvit.copies import search, sketchbook
from pvit.files import remove
from stages import pack
from stages.common.groups import compare_test
from stages.pack import intake


@pytest.fixture
def work(monkeypatch):
    """The images decoded, the pairs aligned, and the sizes of the keypoint indexes built."""
    calls = {"decode": [], "compare": [], "KeypointIndex": []}

    def record(module, name, note):
        real = getattr(module, name)

        def recording(*given, **options):
            calls[name].append(note(*given))
            return real(*given, **options)

        monkeypatch.setattr(module, name, recording)

    for module in (intake, sketchbook):
        record(module, "decode", lambda data, *_: data)
    record(search, "compare", lambda *pair: tuple(int(each["digest"]) for each in pair))
    record(search, "KeypointIndex", lambda sketches, _: len(sketches))
    return calls


@pytest.fixture
def config(tmp_path):
    write_scenes(tmp_path / "train", range(30), frames=2)
    write_scenes(tmp_path / "test", range(100, 110))
    write_scenes(tmp_path / "far", range(200, 204))
    save(ImageOps.mirror(Image.open(tmp_path / "train/a/0-0.jpg")), tmp_path / "test/a/copy.jpg")
    return configure(tmp_path, id={"train": "train", "test": "test"}, ood={"far": "far"})


def packed(config):
    pack.run(config)
    files = sorted(config.workspace.artifacts.glob("shards/*/*"))
    return [path.read_bytes() for path in files], [each.tolist() for each in compare_test(config)]


def sketches_kept(config):
    with closing(sqlite3.connect(config.workspace.sketches)) as database:
        return database.execute("SELECT count(*) FROM sketches").fetchone()[0]


def test_a_change_costs_only_its_images_and_packs_as_a_first_run_does(config, work):
    root = config.workspace.root
    assert len(packed(config)[1][1]) == 1
    assert len(work["decode"]) == 60 + 11 + 4
    write_scenes(root / "train", [50], frames=2)
    write_scenes(root / "far", [210])
    (root / "train/a/2-1.jpg").unlink()
    shutil.move(root / "train/a/4-0.jpg", root / "test/a")
    shutil.move(root / "test/b/101-0.jpg", root / "train/b")
    again = packed(config)
    assert len(work["decode"]) == len(set(work["decode"])) == 75 + 3
    assert len(again[1][1]) == 2
    assert work["compare"].count(work["compare"][0]) == 1
    for folder in (config.workspace.work, config.workspace.artifacts):
        remove(folder)
    assert packed(config) == again


def test_the_training_images_are_searched_once_for_any_labels_seed_or_test(config, work):
    root = config.workspace.root
    packed(config)
    assert work["KeypointIndex"] == [60, 71]
    shutil.move(root / "train/a/2-0.jpg", root / "train/b")
    packed(config.model_copy(update={"seed": 1}).at(root))
    assert work["KeypointIndex"] == [60, 71]
    write_scenes(root / "test", [120])
    packed(config)
    assert work["KeypointIndex"] == [60, 71, 72]


@pytest.mark.parametrize("fault", ["missing", "cut short", "header", "flipped bits", "older"])
def test_sketches_that_cannot_be_trusted_are_made_again(config, fault, monkeypatch, work):
    expected, file = packed(config), config.workspace.sketches
    data = bytearray(file.read_bytes())
    if fault == "flipped bits":
        data[20_000::3000] = bytes(value ^ 16 for value in data[20_000::3000])
    if fault == "older":
        monkeypatch.setattr(sketchbook, "_MAKER", 1)
    file.write_bytes({"cut short": data[:50_000], "header": data[100:]}.get(fault, data))
    if fault == "missing":
        file.unlink()
    remove(config.workspace.work / "pack/test-groups")
    assert packed(config) == expected
    assert len(work["decode"]) > 75 + 60


def test_the_sketches_of_removed_images_go(config):
    pack.run(config)
    for seed in (0, 2, 4):
        (config.workspace.root / f"train/a/{seed}-1.jpg").unlink()
        pack.run(config)
    assert sketches_kept(config) == 71 - 2
    pack.run(configure(config.workspace.root, find_copies=False))
    assert not config.workspace.sketches.exists()


def test_the_benchmark_changes_a_copy_of_the_images(images, tiny_prior, tmp_path, monkeypatch):
    listings = []

    def note(command, cwd, check):
        if command[1] == "pack":
            files = (tmp_path / "images/train").glob("*/*")
            listings.append({path.read_bytes(): path.parent.name for path in files})

    monkeypatch.setattr(changes.subprocess, "run", note)
    changes.measure(images, tmp_path, [tiny_prior], [])
    assert [len(each) for each in listings] == [470, 480, 470, 470]
    assert len(listings[3].items() - listings[2].items()) == 10
    assert len(list(images.glob("train/*/*"))) == 480

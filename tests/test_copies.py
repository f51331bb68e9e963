"""Copies are found from their pixels, stay in one split and count once. Look-alikes stay apart."""

import json
import logging
import shutil
from collections import Counter

import numpy as np
import pytest
from conftest import changed, run_stages
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from benchmarks.harness import scene
from pvit.copies import find_copies
from pvit.errors import PvitError
from stages import bundle, pack, report
from stages.common.groups import compare_test
from stages.common.splits import open_splits
from stages.config import Config

SIZE = (128, 96)


def cropped(image, share=0.85, across=0.8, down=0.1):
    left, top = across * (1 - share) * image.width, down * (1 - share) * image.height
    box = (left, top, left + share * image.width, top + share * image.height)
    return image.resize(image.size, box=box)


CHANGES = {
    "flipped": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "cropped": cropped,
    "turned a little": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
    "turned a quarter": lambda image: image.rotate(90, expand=True),
    "smaller": lambda image: image.reduce(2),
    "stretched": lambda image: image.resize((300, 120)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "grey": lambda image: image.convert("L"),
}


def groups_of(images):
    return find_copies(images, [""] * len(images))[0]


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=80)


def write_scenes(folder, seeds, frames=1):
    """Files CLASS/SEED-FRAME.jpg, of two classes."""
    for seed in seeds:
        for frame in range(frames):
            image = cropped(scene(seed, SIZE), 0.9, frame / frames, frame / frames)
            save(image, folder / "ab"[seed % 2] / f"{seed}-{frame}.jpg")


def paths_by_split(config):
    pack.run(config)
    splits = open_splits(config).items()
    return {name: [item.path for item in split.items()] for name, split in splits}


def seed_of(path):
    return path.rpartition("/")[2].partition("-")[0]


def assert_no_seed_in_two_splits(paths):
    seeds = [set(map(seed_of, own)) for own in paths.values()]
    assert sum(map(len, seeds)) == len(set().union(*seeds))


def configure(root, rate=0.1, **data):
    data = {"id": {"train": "train"}} | data
    return Config(data=data, bundle={"false_alarm_rate": rate}).at(root)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_joins_its_original_and_nothing_else(change):
    originals = [scene(seed, SIZE) for seed in range(40)]
    groups = groups_of([*originals, *map(CHANGES[change], originals)])
    assert len(set(groups[:40])) == 40
    assert np.mean(groups[:40] == groups[40:]) >= 0.95


@pytest.mark.parametrize("others", [0, 4, 40])
def test_a_long_pan_with_pauses_is_one_group_even_if_it_fills_its_class(others):
    wide = np.hstack([np.asarray(scene(seed, (128, 128))) for seed in (100, 101)])
    random = np.random.default_rng(0)
    frames = [
        (wide[:, left : left + 128] + random.normal(0, 2, (128, 128, 3))).clip(0, 255).astype("u1")
        for left in range(0, 128, 16)
        for _ in range(6)
    ]
    groups = groups_of([*frames, *(scene(seed, SIZE) for seed in range(others))])
    assert len(set(groups[:48])) == 1
    assert len(set(groups)) == 1 + others


@pytest.mark.parametrize(("side", "least_share"), [(8, 1), (64, 0.97)])
def test_handwritten_digits_stay_apart(side, least_share):
    digits = [Image.fromarray((each * 15).astype("u1")) for each in load_digits().images[:400]]
    groups = groups_of([each.resize((side, side), Image.Resampling.BICUBIC) for each in digits])
    assert len(set(groups)) >= least_share * 400


def test_parts_under_a_fixed_camera_stay_apart_and_their_copies_do_not(caplog):
    caplog.set_level(logging.INFO)
    parts = []
    for seed in range(60):
        parts.append(image := scene(1000, (128, 128)))
        image.paste(scene(seed, (48, 48)), (40, 40))
        ImageDraw.Draw(image).rectangle((40, 40, 88, 88), outline="black")
    groups = groups_of([*parts, *(ImageOps.mirror(each) for each in parts[:10])])
    assert len(set(groups[:60])) == 60
    assert (groups[60:] == groups[:10]).all()
    assert "fixed camera" in caplog.text


def test_two_fixed_cameras_that_see_several_classes():
    parts = []
    for seed in range(60):
        parts.append(image := scene(1000 + seed % 2, (128, 128)))
        image.paste(scene(seed, (40, 40)), (44, 44))
    assert len(set(find_copies(parts, [seed % 3 for seed in range(60)])[0])) == 60


def test_frames_stay_in_one_split_and_count_once(new_workspace, tmp_path, cli):
    write_scenes(tmp_path / "train", range(100), frames=3)
    config = new_workspace(
        tmp_path / "work", "train.epochs=0", train=str(tmp_path / "train"), test=None, ood=[]
    )
    _, _, err = cli(config.workspace.root, "pack")
    assert "300 images form 100 groups" in err
    paths = paths_by_split(config)
    assert_no_seed_in_two_splits(paths)
    assert sum(map(len, paths.values())) == 300
    run_stages(config)
    manifest = bundle.run(config)
    assert (manifest.calibration_images, manifest.test.images) == (91, 9)  # Cross-fitted
    assert len({seed_of(paths["calibration"][row]) for row in manifest.threshold.rows}) == 25
    listed = (config.workspace.shards("train") / "groups.jsonl").read_text().splitlines()
    first = json.loads(listed[0])
    assert first["paths"] == [paths[first["split"]][row] for row in first["rows"]]
    page = report.run(config).read_text()
    assert "300 images form 100 groups" in page
    assert first["paths"][0] in page


def test_the_search_can_be_turned_off(tmp_path):
    write_scenes(tmp_path / "train", range(6), frames=6)
    with pytest.raises(PvitError, match=r"find_copies.* 36 images count as 6\."):
        pack.run(configure(tmp_path))
    assert len(paths_by_split(configure(tmp_path, find_copies=False))["calibration"]) == 9


def test_repeated_files_and_placeholders_change_no_held_out_image(tmp_path):
    write_scenes(tmp_path / "train", range(60))
    clean = paths_by_split(configure(tmp_path))
    for number in range(30):
        shutil.copy(tmp_path / "train/a/0-0.jpg", tmp_path / f"train/a/z copy {number}.jpg")
    assert paths_by_split(configure(tmp_path)) == clean
    for number in range(30):
        save(Image.new("L", (64, 64), 120 + number % 3), tmp_path / f"train/b/none {number}.png")
    messy = paths_by_split(configure(tmp_path))
    assert sum("none" in path for path in messy.pop("train")) == 3
    assert messy == {name: clean[name] for name in messy}


def test_a_listed_group_stays_in_one_split_even_across_classes(tmp_path):
    lines = ["path,label,patient"]
    for number in range(160):
        name = f"{number // 4}-{number}.jpg"
        save(scene(number, SIZE), tmp_path / name)
        lines.append(f"{name},{'aab'[number % 3]},P{number // 4}")
    (tmp_path / "all.csv").write_text("\n".join(lines))
    paths = paths_by_split(configure(tmp_path, id={"train": "all.csv"}))
    assert_no_seed_in_two_splits(paths)
    assert {name: len(own) for name, own in paths.items()} == Counter(
        train=88, calibration=40, val=16, test=16
    )
    (tmp_path / "train.csv").write_text("\n".join(lines[:139]))
    (tmp_path / "test.csv").write_text("\n".join([lines[0], *lines[139:]]))
    pack.run(config := configure(tmp_path, id={"train": "train.csv", "test": "test.csv"}))
    counted, seen = compare_test(config)
    assert seen.tolist() == [0, 1]
    assert [(row - 2) // 4 for row in counted] == [0, 1, 2, 3, 4]


def test_near_copies_of_training_images_in_test_are_counted_and_left_out(tmp_path, caplog):
    write_scenes(tmp_path / "train", range(40))
    write_scenes(tmp_path / "test", range(36, 50), frames=2)
    config = configure(tmp_path, id={"train": "train", "test": "test"})
    test = paths_by_split(config)["test"]
    assert "8 of the 28 test images have a copy" in caplog.text
    counted, _ = compare_test(config)
    assert sorted(int(seed_of(test[row])) for row in counted) == list(range(40, 50))


def test_other_groups_in_test_alone_outdate_the_bundle(new_workspace, tmp_path):
    write_scenes(tmp_path / "train", range(80))
    write_scenes(tmp_path / "test", range(80, 90), frames=3)
    folders = {name: str(tmp_path / name) for name in ("train", "test")}
    run_stages(config := new_workspace(tmp_path / "work", "train.epochs=0", ood=[], **folders))
    assert bundle.run(config).test.images == 10
    run_stages(config := changed(config, "data.find_copies=false"))
    assert bundle.run(config).test.images == 30

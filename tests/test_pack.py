import io
import json
import logging
import pickle
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import pytest
from conftest import read_source
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pvit.copies import sketchbook
from pvit.errors import PvitError
from pvit.manifest import StaleError
from stages import pack
from stages.common.splits import open_splits, splitter
from stages.config import Config
from stages.pack import intake, writing
from stores.shards import _member
from stores.sources import Item


def png(number):
    stream = io.BytesIO()
    Image.new("RGB", (2, 2), (number % 256, number // 256, 0)).save(stream, "PNG")
    return stream.getvalue()


def fill(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (folder / f"{number}.v1.JPEG").write_bytes(png(number))


def configure(root, /, seed=0, rate=0.25, **data):
    data = {"id": {"train": "train"}, "shard_size": 8, "calibration_share": 0.1} | data
    return Config(seed=seed, data=data, bundle={"false_alarm_rate": rate}).at(root)


def rows(split):
    indexes = [shard.index() for shard in split.shards]
    return [
        (path, split.classes[label] if label >= 0 else None, index.read(row))
        for index in indexes
        for row, (path, label) in enumerate(zip(index.paths, index.labels, strict=True))
    ]


def packed(config):
    pack.run(config)
    return open_splits(config)


def contents(root):
    files = (path for path in (root / "artifacts").rglob("*") if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in files}


BOTH = {"train": "train", "test": "test"}


@pytest.fixture
def root(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    root = tmp_path / "my work #1"
    fill(root / "train/cat", range(30))
    fill(root / "train/狗 $x", range(30, 40))
    fill(root / "test/狗 $x", range(40, 43))
    fill(root / "far", [50])
    fill(root / "far/deep/er", [51])
    return root


@pytest.fixture
def no_decoding(monkeypatch):
    def forbid():
        for module in (intake, sketchbook):
            monkeypatch.setattr(module, "decode", lambda *_, **__: pytest.fail("decoded"))

    return forbid


def test_every_image_lands_once_with_its_bytes_and_class(root):
    opened = packed(configure(root, ood={"far": "far"}))
    for name in ("val", "calibration", "test"):
        assert Counter(label for _, label, _ in rows(opened[name])) == {"cat": 3, "狗 $x": 1}
    assert [shard.rows for shard in opened["train"].shards] == [8, 8, 8, 4]
    known = [row for name in ("train", "val", "calibration", "test") for row in rows(opened[name])]
    files = root.glob("train/*/*")
    assert sorted(known) == sorted(
        (str(file.relative_to(root)), file.parent.name, file.read_bytes()) for file in files
    )
    assert rows(opened["train"]) != sorted(rows(opened["train"]))
    assert rows(pickle.loads(pickle.dumps(opened["ood-far"]))) == [
        ("far/50.v1.JPEG", None, png(50)),
        ("far/deep/er/51.v1.JPEG", None, png(51)),
    ]
    assert opened["ood-far"].classes == []


def test_shards_are_webdataset_and_a_source_again(root):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    shard = (val := packed(configure(root))["val"]).shards[0]
    with shard.path.open("rb") as stream:
        samples = list(group_by_keys(tar_file_expander([{"url": "", "stream": stream}])))
    assert [
        (json.loads(sample["json"])["path"], val.classes[int(sample["cls"])], sample["png"])
        for sample in samples
    ] == rows(val)
    again = {(item.path, item.label, item.data) for item in read_source(shard.path.parent)}
    assert again == {(i.path, i.label, i.data) for i in read_source(root / "train", "train")}


def test_output_depends_on_the_images_and_the_seed_alone(root, tmp_path):
    other = shutil.copytree(root, tmp_path / "other", copy_function=shutil.copy)
    first = packed(configure(root))["train"]
    pack.run(configure(other))
    assert contents(root) == contents(other)
    shutil.make_archive(other / "all", "gztar", other, "train")
    moved = packed(configure(other, id={"train": "all.tar.gz"}))["train"]
    assert [shard.key for shard in moved.shards] == [shard.key for shard in first.shards]
    assert moved.fingerprint != first.fingerprint
    assert packed(configure(root, seed=1))["train"].shards[0].key != first.shards[0].key


def test_only_changed_sources_are_packed_and_unlisted_ones_go(root, caplog, no_decoding):
    config = configure(root, ood={"far": "far"})
    pack.run(config)
    (root / "far/50.v1.JPEG").write_bytes(png(52))
    assert rows(packed(config)["ood-far"])[0][2] == png(52)
    assert "train: the shards are current" in caplog.text
    no_decoding()
    pack.run(configure(root).at(root, has_overrides=True))
    assert config.workspace.shards("ood-far").exists()
    pack.run(configure(root))
    assert not config.workspace.shards("ood-far").exists()


def test_opening_needs_current_settings_and_no_images(root):
    config = configure(root, ood={"far": "far"})
    with pytest.raises(StaleError, match="pipeline pack"):
        open_splits(config)
    pack.run(config)
    shutil.rmtree(root / "train")
    assert open_splits(config)["train"].rows == 28
    for change in ({"seed": 1}, {"val_share": 0.2}, {"id": BOTH}):
        changed = configure(root, ood={"far": "far"}, **change)
        assert open_splits(changed, ["ood-far"])["ood-far"].rows == 2
        with pytest.raises(StaleError, match=r"other settings.*pipeline pack"):
            open_splits(changed, ["val"])


@pytest.mark.parametrize("fault", ["flip", "cut", "gone", "index", "swap"])
def test_damage_is_named_and_repaired(root, fault):
    config = configure(root)
    shard, neighbour = packed(config)["train"].shards[:2]
    sound, data = contents(root), bytearray(shard.path.read_bytes())
    data[shard.index().offsets[3] + 20] ^= 1
    if fault == "gone":
        shard.path.unlink()
    elif fault == "index":
        shutil.copy(neighbour.path.with_suffix(".json"), shard.path.with_suffix(".json"))
    else:
        faulty = {"flip": data, "cut": data[:3072], "swap": neighbour.path.read_bytes()}
        shard.path.write_bytes(faulty[fault])
    checks = [shard.verify, lambda: shard.index().read(3)]
    for check in checks + [lambda: open_splits(config)] * (fault in ("cut", "gone")):
        with pytest.raises(StaleError, match=r"train-00000.*Run `pipeline pack`\."):
            check()
    pack.run(config)
    assert contents(root) == sound


def test_unreadable_images_are_listed_and_too_many_keep_the_old_shards(root, caplog):
    bad = {"cat/cut.png": png(0)[:45], "cat/empty.png": b"", "loose.png": png(99)}
    for name, data in bad.items():
        (root / "train" / name).write_bytes(data)
    assert sum(split.rows for split in packed(configure(root)).values()) == 40
    assert "left out 3 unreadable" in caplog.text
    listing = (root / "artifacts/shards/train/unreadable.jsonl").read_text().splitlines()
    assert [json.loads(line)["path"] for line in listing] == [f"train/{name}" for name in bad]
    before = contents(root)
    with pytest.raises(PvitError, match=r"3 of 43 .* allows 5%\.\n.*empty\.png' \(empty file\)"):
        pack.run(configure(root, max_unreadable=0.05))
    assert contents(root) == before


def test_test_labels_follow_names_and_may_be_absent(root):
    test = packed(configure(root, id=BOTH))["test"]
    assert rows(test) == [(f"test/狗 $x/{n}.v1.JPEG", "狗 $x", png(n)) for n in range(40, 43)]
    flat = packed(configure(root, id={"test": "test/狗 $x"}))["test"]
    assert (flat.classes, flat.shards[0].index().labels) == ([], [-1, -1, -1])


@pytest.mark.parametrize("order", [["train", "test"], ["test", "train"]])
def test_a_test_class_that_training_lacks(root, order):
    config = configure(root, id=BOTH)
    fill(root / "test/owl", [60])
    with pytest.raises(PvitError, match="class 'owl'"):
        pack.run(config, order)


def test_a_stale_side_causes_no_false_error(root):
    config = configure(root, id=BOTH)
    pack.run(config)
    fill(root / "test/owl", [60])
    fill(root / "train/owl", [61])
    pack.run(config, ["test"])
    with pytest.raises(PvitError, match="class 'owl'"):
        open_splits(config)
    assert packed(config)["train"].classes == ["cat", "owl", "狗 $x"]


@pytest.mark.parametrize("order", [["train", "test"], ["test", "train"]])
def test_images_in_both_training_and_test_are_counted(root, caplog, order):
    fill(root / "test/cat", [0, 1])
    pack.run(configure(root, id=BOTH), order)
    assert caplog.text.count("2 of the 5 test images have a copy or their group among") == 1


def test_copies_share_a_split_and_every_class_is_in_train(root, caplog):
    fill(root / "train/cat/again", range(30))
    fill(root / "train/twin", [0])
    opened = packed(configure(root))
    images = [{data for _, _, data in rows(split)} for split in opened.values()]
    assert sum(map(len, images)) == len(set().union(*images)) == 40
    assert {label for _, label, _ in rows(opened["train"])} == {"cat", "twin", "狗 $x"}
    assert "30 identical files are packed only once" in caplog.text


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"rate": 0.02}, "rate of 0.02: add at least 13 different ones"),
        ({"val_share": 0.8}, "must be below 1"),
        ({"ood": {"far": "typo"}}, "Cannot read typo"),
    ],
)
def test_faults_are_found_before_any_decoding(root, no_decoding, change, fault):
    no_decoding()
    with pytest.raises(PvitError, match=fault):
        pack.run(configure(root, **change))


def test_the_shares_adapt_to_few_images_and_to_the_rate(root):
    def sizes(**changes):
        return {name: split.rows for name, split in packed(configure(root, **changes)).items()}

    assert sizes(rate=0.05) == {"train": 15, "val": 3, "calibration": 19, "test": 3}
    assert sizes(rate=0.25)["calibration"] == 4
    assert sizes(rate=1 / 37) == {"train": 2, "val": 1, "calibration": 36, "test": 1}
    assert sizes(val_share=0.01)["val"] == 1
    fill(root / "train/cat", range(100, 160))
    assert sizes(rate=0.05, calibration_share=None) == {
        "train": 57,
        "val": 9,
        "calibration": 25,
        "test": 9,
    }


def test_an_empty_class_or_source(root):
    (root / "train/owl").mkdir()
    for source in ("train", shutil.make_archive(root / "all", "zip", root, "train")):
        with pytest.raises(PvitError, match="no readable image in the class 'owl'"):
            pack.run(configure(root, id={"train": source}))
    with pytest.raises(PvitError, match="holds no images"):
        pack.run(configure(root, id={"test": "train/owl"}))
    (root / "train/owl/1.png").touch()
    with pytest.raises(PvitError, match="no readable image in the class 'owl'"):
        pack.run(configure(root))


@pytest.mark.parametrize(("workspace", "source"), [("train", "."), ("train/work", "..")])
def test_a_source_that_holds_the_workspace_ignores_it(root, no_decoding, workspace, source):
    config = configure(root / workspace, id={"train": source})
    fill(config.workspace.results, [70])
    assert packed(config)["train"].classes == ["cat", "狗 $x"]
    no_decoding()
    pack.run(config)


def test_a_list_follows_its_images_and_its_root(root):
    (root / "list.txt").write_text("50.v1.JPEG -1\n")
    config = configure(root, id={}, ood={"far": "list.txt"}, root="far")
    pack.run(config)
    (root / "far/50.v1.JPEG").write_bytes(png(52))
    assert rows(packed(config)["ood-far"]) == [("far/50.v1.JPEG", None, png(52))]


def test_any_stream_of_items_can_be_packed(tmp_path):
    config = configure(tmp_path)
    writing.pack_items(
        (Item(f"\udcff{n}", "ab"[n % 2], png(n)) for n in range(40)), config, "train"
    )
    opened = open_splits(config)
    assert [split.rows for split in opened.values()] == [28, 4, 4, 4]
    assert all(data == png(int(path[4:])) for path, _, data in rows(opened["train"]))


def test_packing_does_not_import_torch(root):
    code = (
        "import sys; from stages import pack, config; "
        "pack.run(config.Config(data={'id': {'test': 'test'}})); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=root, check=False).returncode == 0


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=12),
    percents=st.tuples(*[st.integers(3, 30)] * 3),
    seed=st.integers(0, 99),
)
def test_splits_are_stratified_and_leave_each_class_in_train(sizes, percents, seed):
    counts = {str(name): size for name, size in enumerate([200, *sizes])}
    shares = dict(zip(("val", "calibration", "test"), (p / 100 for p in percents), strict=True))
    data = {f"{name}_share": share for name, share in shares.items()}
    config = Config(seed=seed, data=data, bundle={"false_alarm_rate": 0.5})
    quotas = splitter(config).quotas(counts)
    assert quotas == splitter(config).quotas(dict(reversed(counts.items())))
    for name, count in counts.items():
        assert quotas[name].total() < count
        assert all(abs(quotas[name][split] - share * count) <= 3 for split, share in shares.items())
    for split, share in shares.items():
        size = sum(quota[split] for quota in quotas.values())
        assert size == pytest.approx(share * sum(counts.values()), abs=0.501)


@pytest.mark.parametrize("size", [0, 1, 512, 70_000])
def test_a_hand_built_tar_member_has_the_bytes_that_tarfile_gives(size):
    header, data = tarfile.TarInfo("000000042.jpg"), b"x" * size
    header.size = size
    expected = header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-size % tarfile.BLOCKSIZE)
    assert _member(header.name, data) == expected

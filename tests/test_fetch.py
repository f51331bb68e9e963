import pickle
import struct
from collections import Counter
from urllib.error import URLError

import numpy as np
import pytest
from conftest import read_source
from PIL import Image
from scipy.io import savemat
from sklearn.datasets import load_digits
from torchvision import datasets

from pvit.errors import PvitError
from pvit.images import decode
from stages import fetch, pack
from stages.common.splits import open_splits
from stages.config import Config

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Files on disk pass for downloaded ones, and nothing reaches the network."""

    def unreachable(*_, **__):
        raise URLError("no route to host")

    for module in (datasets.cifar, datasets.svhn, datasets.mnist):
        monkeypatch.setattr(module, "check_integrity", lambda *_, **__: True)
    for module in (datasets.cifar, datasets.dtd, datasets.mnist):
        monkeypatch.setattr(module, "download_and_extract_archive", unreachable)
    monkeypatch.setattr(datasets.svhn, "download_url", lambda *_, **__: None)


def fetched(root, name):
    config = Config(data={"root": ".", "fetch": [name]}).at(root)
    fetch.run(config)
    items = list(read_source(config.workspace.dataset(name)))
    return [item.label for item in items], [np.asarray(decode(item.data)) for item in items]


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(("name", "kind"), [("cifar10", "CIFAR10"), ("cifar100", "CIFAR100")])
def test_cifar(tmp_path, name, kind, split):
    layout = getattr(datasets, kind)
    (folder := tmp_path / layout.base_folder).mkdir()
    labels = "labels" if name == "cifar10" else "fine_labels"
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(2, -1), labels: [1, 0]}
    files = getattr(layout, f"{split}_list")
    for file, _ in files:
        (folder / file).write_bytes(pickle.dumps(batch))
    (folder / layout.meta["filename"]).write_bytes(pickle.dumps({layout.meta["key"]: ["a", "b"]}))
    classes, images = fetched(tmp_path, f"{name}-{split}")
    assert classes == ["b", "a"] * len(files)
    assert np.array_equal(images[:2], PIXELS)


@pytest.mark.parametrize("split", ["train", "test"])
def test_svhn_where_the_label_10_is_the_digit_0(tmp_path, split):
    savemat(tmp_path / f"{split}_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": [[10], [3]]})
    classes, images = fetched(tmp_path, f"svhn-{split}")
    assert classes == ["0", "3"]
    assert np.array_equal(images, PIXELS)


@pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
def test_fashion_mnist(tmp_path, split, prefix):
    (folder := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    grey = PIXELS[:, :28, :28, 0]
    header = struct.pack(">4I", 2051, *grey.shape)
    (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + grey.tobytes())
    (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 2049, 2, 0, 9))
    classes, images = fetched(tmp_path, f"fashion-mnist-{split}")
    assert classes == ["T-shirt-top", "Ankle boot"]
    assert np.array_equal(np.array(images)[..., 1], grey)


@pytest.mark.parametrize("split", ["train", "test"])
def test_dtd(tmp_path, split):
    folder, names = tmp_path / "dtd/dtd", ["woven/woven_0001.jpg", "banded/banded_0002.jpg"]
    for name, pixels in zip(names, PIXELS, strict=True):
        (folder / "images" / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(folder / "images" / name)
    (folder / "labels").mkdir()
    (folder / f"labels/{split}1.txt").write_text("\n".join(names))
    classes, images = fetched(tmp_path, f"dtd-{split}")
    assert classes == ["woven", "banded"]
    assert np.array_equal(images[1], Image.open(folder / "images" / names[1]))


def test_faults_are_short_and_leave_no_archive(tmp_path):
    config = Config().at(tmp_path)
    with pytest.raises(PvitError, match=r"Cannot download DTD .*no route to host"):
        fetch.run(config, ["dtd-test"])
    assert not config.workspace.dataset("dtd-test").exists()
    with pytest.raises(PvitError, match=r"no data set 'mnist'.*fashion-mnist-test"):
        fetch.run(config, ["mnist"])


def test_embedded_digits(tmp_path):
    digits = load_digits()
    classes, images = fetched(tmp_path, "digits-known")
    assert classes == [str(digit) for digit in digits.target if digit < 6]
    assert np.allclose(
        np.array(images)[..., 0] / 255, digits.images[digits.target < 6] / 16, 0, 0.01
    )
    assert Counter(fetched(tmp_path, "digits-unknown")[0]) == dict.fromkeys("6789", 75)


def test_pack_fetches_a_missing_data_set_with_the_same_bytes_each_time(tmp_path):
    config = Config(data={"ood": {"far": "datasets/photos.tar"}}).at(tmp_path)
    pack.run(config)
    assert open_splits(config)["ood-far"].rows == 150
    path = config.workspace.dataset("photos")
    first = path.read_bytes()
    path.write_bytes(b"mine")
    fetch.run(config, ["photos"])
    assert path.read_bytes() == b"mine"
    path.unlink()
    fetch.run(config, ["photos"])
    assert path.read_bytes() == first

"""The `fetch` stage: data sets by name, each written as a plain tar of class folders."""

import io
import logging
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from http.client import HTTPException
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pvit.errors import PvitError
from pvit.files import replacing
from pvit.images import decode
from pvit.progress import progress
from stages.config import Config

log = logging.getLogger(__name__)

Files = Iterator[tuple[str, bytes]]
"""The name in the archive and the bytes of each image."""


def _png(pixels: Any) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def _numbered(images: Iterable[Any], classes: Iterable[Any]) -> Files:
    for number, (pixels, name) in enumerate(zip(images, classes, strict=True)):
        # Fashion-MNIST has the class "T-shirt/top".
        yield f"{str(name).replace('/', '-')}/{number:05d}.png", _png(pixels)


def _from_scikit_learn(name: str) -> Path:
    """A data file that it ships. Importing its loaders would take twice as long as all the rest."""
    return Path(str(distribution("scikit-learn").locate_file(f"sklearn/datasets/{name}")))


def _digits(digits: range, each: int | None, root: Path) -> Files:
    """The 8 × 8 handwritten digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them."""
    table = np.loadtxt(_from_scikit_learn("data/digits.csv.gz"), np.uint8, delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    rows = np.sort(np.concatenate([np.flatnonzero(labels == d)[:each] for d in digits]))
    return _numbered((images[rows] * (255 / 16)).round().astype(np.uint8), labels[rows])


def _photos(root: Path) -> Files:
    """Crops of scikit-learn's two sample photos, both from Flickr under CC BY 2.0.

    china.jpg is by danielbuechele and flower.jpg by vultilion.
    """
    # RandomState's stream is frozen across NumPy releases, and Generator's is not.
    random = np.random.RandomState(0)
    for name in ("china", "flower"):
        photo = np.asarray(decode(_from_scikit_learn(f"images/{name}.jpg")))
        for number in range(75):
            side = random.randint(64, 193)
            top, left = (random.randint(length - side + 1) for length in photo.shape[:2])
            yield f"{name}/{number:05d}.png", _png(photo[top : top + side, left : left + side])


def _download(kind: str, root: Path, **options: Any) -> Any:
    from torchvision import datasets

    try:
        with redirect_stdout(sys.stderr):
            return getattr(datasets, kind)(str(root), download=True, **options)
    except (OSError, RuntimeError, HTTPException, EOFError, tarfile.TarError) as error:
        cause = " ".join(str(error).split())[:160]
        raise PvitError(
            f"Cannot download {kind} to {root}: {cause}\n"
            "Check the network, or set data.root to a folder that holds torchvision's copy."
        ) from error


def _arrays(kind: str, split: str, root: Path) -> Files:
    data = _download(kind, root, train=split == "train")
    return _numbered(np.asarray(data.data), (data.classes[int(label)] for label in data.targets))


def _svhn(split: str, root: Path) -> Files:
    data = _download("SVHN", root, split=split)
    return _numbered(data.data.transpose(0, 2, 3, 1), data.labels)


def _dtd(split: str, root: Path) -> Files:
    """The first of DTD's ten partitions, with the original JPEG bytes."""
    data = _download("DTD", root, split=split, loader=Path)
    for row in range(len(data)):
        path, label = data[row]
        yield f"{data.classes[label]}/{path.name}", path.read_bytes()


DATASETS: dict[str, Callable[[Path], Files]] = {
    "digits-known": partial(_digits, range(6), None),
    "digits-unknown": partial(_digits, range(6, 10), 75),
    "photos": _photos,
    "cifar10-train": partial(_arrays, "CIFAR10", "train"),
    "cifar10-test": partial(_arrays, "CIFAR10", "test"),
    "cifar100-train": partial(_arrays, "CIFAR100", "train"),
    "cifar100-test": partial(_arrays, "CIFAR100", "test"),
    "svhn-train": partial(_svhn, "train"),
    "svhn-test": partial(_svhn, "test"),
    "dtd-train": partial(_dtd, "train"),
    "dtd-test": partial(_dtd, "test"),
    "fashion-mnist-train": partial(_arrays, "FashionMNIST", "train"),
    "fashion-mnist-test": partial(_arrays, "FashionMNIST", "test"),
}
"""Each takes the folder for downloads."""


def run(config: Config, names: Sequence[str] | None = None) -> None:
    """Write the archive of each named data set that has none. By default those of `data.fetch`."""
    names = config.data.fetch if names is None else names
    for name in names:
        if name not in DATASETS:
            raise PvitError(f"There is no data set {name!r}. Choose from: {', '.join(DATASETS)}.")
    workspace = config.workspace
    root = config.path(config.data.root) if config.data.root else workspace.work / "downloads"
    for name in names:
        target = workspace.dataset(name)
        if target.exists():
            continue
        with replacing(target, workspace.work) as path, tarfile.open(path, "w") as archive:
            for member, data in progress(f"Writing {name}", DATASETS[name](root)):
                header = tarfile.TarInfo(member)
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
        log.info(f"Wrote {target.relative_to(workspace.root)}.")

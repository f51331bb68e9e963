"""The images and labels that `fit` is given: a folder, a list, an array or a torch Dataset."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pvit.errors import PvitError
from pvit.files import content_digest
from pvit.fitting.datasets import Stored, stored_rows
from pvit.folders import walk
from pvit.images import UnreadableImage, decode, read_file
from pvit.inputs import batches, decodable, each_image, is_folder, path_of
from pvit.names import class_name, export_splits, folder_class
from pvit.prefetch import prefetch_each
from pvit.progress import progress

log = logging.getLogger(__name__)

MAX_UNREADABLE = 0.1
# From here on, several whole numbers round to the same float.
MAX_EXACT_FLOAT = 2**53

Label = int | str


class Example(NamedTuple):
    load: Callable[[], Any]
    """Gives the image. A Dataset's images are loaded only when they are needed."""
    name: str
    """For messages: its path, or else its position."""
    label: Label | None = None
    group: str | None = None
    digest: str = ""


class Examples(NamedTuple):
    items: list[Example]
    class_names: Sequence[str] | None = None
    """A Dataset's classes, in the order of its integer labels."""
    transform: Any = None
    """The transform that was taken off a Dataset."""


def read_examples(
    images: Any, labels: Any = None, groups: Any = None, class_depth: int = 1, mixed: bool = False
) -> Examples:
    """The images that can be read, each with its label and a digest of its content.

    Where some have a label, those without one are kept only if `mixed`.
    """
    if is_folder(images):
        if labels is not None or groups is not None:
            raise PvitError("With labels or groups, give a list of the images, not their folder.")
        examples = _from_folder(os.fspath(images), class_depth)
    elif isinstance(images, Dataset | DataLoader):
        examples = _from_dataset(images)
    elif isinstance(images, str | os.PathLike):
        raise PvitError(f"{images} is no folder. Give a folder of images, or a list of them.")
    else:
        # Of three dimensions, `detect` takes an array for one image. Here it is many grey ones.
        each: Any = images if getattr(images, "ndim", 0) == 3 else each_image(images)
        # A generator may reuse its buffer, so its arrays are copied.
        listed = list(each if hasattr(each, "__len__") else map(decodable, each))
        examples = Examples([_example(listed, number) for number in range(len(listed))])
    if not (items := examples.items):
        raise PvitError(f"There are no images{f' in {images}' if is_folder(images) else ''}.")
    if labels is not None:
        pairs = zip(items, one_each(labels, len(items), "labels"), strict=True)
        items = [item._replace(label=label) for item, label in pairs]
    if groups is not None:
        pairs = zip(items, one_each(groups, len(items), "groups"), strict=True)
        items = [item._replace(group=None if g is None else str(g)) for item, g in pairs]
    return examples._replace(items=_readable(items, mixed))


def class_list(classes: Any) -> list[str] | None:
    """From a sequence, or from a mapping between numbers and names in either direction."""
    if isinstance(classes, Mapping):
        numbered = dict(classes) if 0 in classes else {n: name for name, n in classes.items()}
        if set(numbered) != set(range(len(classes))):
            raise PvitError("`classes` must be a list, or map the numbers from 0 to names or back.")
        classes = [numbered[number] for number in range(len(numbered))]
    return None if classes is None else [class_name(str(name)) for name in classes]


def named(
    items: list[Example], classes: list[str] | None, own: Sequence[str] | None
) -> list[Example]:
    """`classes` name integer labels by position. They also rename a Dataset's `own` classes."""
    renames = own and classes and len(own) == len(classes) and set(own) != set(classes)
    names = dict(zip(own or (), classes or (), strict=True)) if renames else {}

    def name(label: Label | None) -> Label | None:
        if not (isinstance(label, int) and classes):
            return names.get(str(label), label)
        if not 0 <= label < len(classes):
            raise PvitError(f"The label {label} is no position among {len(classes)} classes.")
        return classes[label]

    return [item._replace(label=name(item.label)) for item in items]


def one_each(values: Any, count: int, name: str) -> list[Label | None]:
    """Labels or group names from any sequence. A missing one is None."""
    if len(values := values.tolist() if hasattr(values, "tolist") else list(values)) != count:
        raise PvitError(f"There are {count:,} images and {len(values):,} {name}.")
    return [_label(value) for value in values]


def _example(images: Sequence[Any], number: int, label: Label | None = None) -> Example:
    name = path_of(images[number]) or f"image {number}"
    return Example(lambda: decodable(images[number]), name, label)


def _label(value: Any) -> Label | None:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, Integral):
        return None if value == -1 else int(value)
    if value is None or (isinstance(value, Real) and np.isnan(float(value))):
        return None
    if isinstance(value, str):
        return class_name(value.strip()) or None
    if isinstance(value, Real) and float(value).is_integer():
        if abs(float(value)) >= MAX_EXACT_FLOAT:
            raise PvitError(
                f"The label or group {value} is too large for a float, which may have merged it "
                "with others. Give them as integers or as text."
            )
        return _label(int(float(value)))
    raise PvitError(f"A label is one name or whole number for each image, not {value!r:.60}.")


def _from_folder(folder: str, depth: int) -> Examples:
    entries = [entry for entry in walk(Path(folder), folder) if entry.kind == "image"]
    if splits := export_splits({entry.folder[0] for entry in entries if entry.folder}):
        training = Path(folder, splits["train"][0])
        raise PvitError(f"{folder} holds a data set's splits, not classes. Give {training}.")
    paths = [Path(folder, entry.name) for entry in entries]
    labels = (folder_class(entry.folder, depth) for entry in entries)
    return Examples([_example(paths, number, label) for number, label in enumerate(labels)])


def _from_dataset(dataset: Any) -> Examples:
    def example(number: int, stored: Stored, row: int) -> Example:
        image, label = stored.pair(row)
        label = _label(label)
        if isinstance(label, int) and stored.classes and 0 <= label < len(stored.classes):
            label = stored.classes[label]
        name = path_of(image) or f"image {number}"
        return Example(lambda: decodable(stored.pair(row)[0]), name, label)

    rows = stored_rows(dataset)
    items = [example(number, *row) for number, row in enumerate(progress("Reading labels", rows))]
    return Examples(items, rows[0][0].classes, rows[0][0].transform) if rows else Examples([])


def _digest(image: Any) -> str | UnreadableImage:
    """Of a file's bytes, as `pack` takes it, or else of the pixels."""
    try:
        data = read_file(Path(image)) if isinstance(image, str | os.PathLike) else image
        if isinstance(data, bytes):
            decode(data, side=1)
            return content_digest(data)
        pixels = decode(data)
        return content_digest(f"{pixels.size}".encode() + pixels.tobytes())
    except UnreadableImage as error:
        return error


def _readable(items: list[Example], mixed: bool) -> list[Example]:
    images = batches((item.load() for item in items), 64)
    digests = prefetch_each(_digest, images)
    labelled = not mixed and any(item.label is not None for item in items)
    kept, faults = [], []
    for item, digest in zip(items, progress("Reading images", digests, len(items)), strict=True):
        if not isinstance(digest, str):
            faults.append(f"{item.name}: {digest}")
        elif labelled and item.label is None:
            faults.append(f"{item.name}: its label is missing or -1")
        else:
            kept.append(item._replace(digest=digest))
    if faults:
        summary = f"{len(faults):,} of {len(items):,} images cannot be used, such as {faults[0]}."
        if len(faults) > MAX_UNREADABLE * len(items):
            raise PvitError(summary)
        log.warning(f"{summary} They are left out.")
    return kept

"""The images that `teach` is given, in any of its forms, each with its mark."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pvit.bundle.marks import read_marks
from pvit.errors import PvitError
from pvit.fitting.examples import Example, named, read_examples
from pvit.inputs import each_image, is_folder, is_single
from pvit.names import class_depth, class_name, same_class


class Marked(NamedTuple):
    example: Example
    """Its label is None for an unknown image, and for a known one that was given no class."""
    is_unknown: bool


def read_marked(unknown: Any, known: Any, labels: Any, classes: list[str]) -> list[Marked]:
    """Each different image once, in the order of their digests."""
    unknowns, knowns = read_unlabelled(unknown), list(_known(known, classes))
    for path in [labels] if isinstance(labels, str | os.PathLike) else labels or ():
        marks = read_marks(path, classes)
        unknowns += read_unlabelled(marks.unknown)
        knowns += _known(marks.known, classes)
    knowns = [e._replace(label=e.label and same_class(str(e.label), classes)) for e in knowns]
    marked: dict[str, Marked] = {}
    for each in [*(Marked(e, True) for e in unknowns), *(Marked(e, False) for e in knowns)]:
        first = marked.setdefault(each.example.digest, each)
        if _mark(first) != _mark(each):
            twin = "" if first.example.name == each.example.name else f", as {each.example.name},"
            raise PvitError(
                f"{first.example.name} is marked {_mark(first)} and also{twin} {_mark(each)}. "
                "Keep one mark."
            )
    if not marked:
        raise PvitError("There is nothing to teach. Give unknown images, known images or marks.")
    return [marked[digest] for digest in sorted(marked)]


def _mark(each: Marked) -> str:
    label = each.example.label
    return "unknown" if each.is_unknown else "known" if label is None else f"known ({label})"


def _listed(images: Any) -> list[Any]:
    """Images and folders. One that is missing is an error, since each example matters."""
    if images is None:
        return []
    whole = is_folder(images) or is_single(images)
    listed = [images] if whole else list(each_image(images))
    for each in listed:
        if isinstance(each, str | os.PathLike) and not Path(each).exists():
            raise PvitError(f"{each} does not exist. Was it moved?")
    return listed


def read_unlabelled(images: Any) -> list[Example]:
    """Images and folders of them, whose subfolders name no classes."""
    found = []
    for each in _listed(images):
        inside = list(each_image(each)) if is_folder(each) else [each]
        if not inside:
            raise PvitError(f"There are no images in {each}.")
        found += inside
    return read_examples(found).items if found else []


def _known(known: Any, classes: list[str]) -> Iterator[Example]:
    if isinstance(known, Mapping):
        for label, images in known.items():
            name = class_name(label.strip()) or None if isinstance(label, str) else label
            yield from _by_name([e._replace(label=name) for e in read_unlabelled(images)], classes)
    elif isinstance(known, tuple) and len(known) == 2 and not _is_source(known[1]):
        yield from _by_name(read_examples(known[0], known[1], mixed=True).items, classes)
    else:
        listed, depth = _listed(known), class_depth(classes)
        for folder in filter(is_folder, listed):
            yield from read_examples(folder, class_depth=depth, mixed=True).items
        yield from read_unlabelled([each for each in listed if not is_folder(each)])


def _is_source(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _by_name(items: list[Example], classes: list[str]) -> list[Example]:
    """A whole number is a class's name if the classes are numbers, and else its position."""
    if all(name.isdecimal() for name in classes):
        return [i if i.label is None else i._replace(label=str(i.label)) for i in items]
    return named(items, classes, None)

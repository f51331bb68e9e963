"""Checks on the classes of the training and test images."""

from collections.abc import Collection, Iterable, Mapping

from pvit.errors import PvitError


def check_classes(counts: Mapping[str | None, int], shown: str) -> None:
    """Refuse training images without labels, with an empty class, or with one class."""
    classes = {name: count for name, count in counts.items() if name is not None}
    if not classes:
        raise PvitError(
            f"The training images in {shown} have no classes, and at least 2 are needed. Put each "
            "class in a subfolder, or give a list with a `label` column."
        )
    if empty := [name for name, count in classes.items() if not count]:
        raise PvitError(
            f"{shown} has no readable image in the class {_some(empty)}. Each class needs at "
            "least 1: add images, or remove the class."
        )
    if len(classes) == 1:
        raise PvitError(f"{shown} has only the class {_some(classes)}, and at least 2 are needed.")


def check_test_classes(train: Collection[str], test: Collection[str]) -> None:
    if unknown := set(test) - set(train):
        raise PvitError(
            f"The test images have the class {_some(unknown)}, which the training images lack. "
            "Add it to them, or move it to an OOD set."
        )


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 5} more" if len(ordered) > 5 else ""
    return ", ".join(map(repr, ordered[:5])) + more

"""Checks on the classes of the training and test images."""

import json
from collections.abc import Collection, Iterable, Mapping

from pvit.errors import PvitError
from pvit.names import check_spellings
from stores.sources import Source


def check_classes(counts: Mapping[str | None, int], shown: str) -> None:
    """Refuse training images with an empty or misspelt class."""
    classes = {name: count for name, count in counts.items() if name is not None}
    check_spellings(classes, shown)
    if empty := [name for name, count in classes.items() if not count]:
        raise PvitError(
            f"{shown} has no readable image in the class {listed(empty)}. Each class needs at "
            "least 1: add images, or remove the class."
        )


def check_test_classes(train: Collection[str], test: Collection[str]) -> None:
    if unknown := set(test) - set(train):
        check_spellings([*train, *test], "the training and test images")
        raise PvitError(
            f"The test images have the class {listed(unknown)}, which the training images lack. "
            "Add it to them, or move it to an OOD set."
        )


def check_not_an_export(source: Source) -> None:
    """Refuse training images whose top folders are splits, such as `train` and `test`."""
    if (paths := source.split_paths()) is None:
        return
    is_folder = source.at.path.is_dir()
    setting = {name: each[0] if len(each) == 1 else each for name, each in paths.items()}
    raise PvitError(
        f"{source.at.shown} holds splits, not classes. {'Set' if is_folder else 'Unpack it, set'} "
        f"data.id in params.yaml to {json.dumps(setting, ensure_ascii=False)}, and run "
        "`pipeline pack`."
    )


def listed(names: Iterable[str], most: int = 5) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(map(repr, ordered[:most])) + more

"""The guard for every option that names an output, so that no command destroys a user's file."""

import csv
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.verdicts import COLUMNS, SCAN_COLUMNS
from pvit.bundle.format import DETECTOR_FILE
from pvit.detector_names import DetectorName
from pvit.errors import PvitError
from pvit.files import check_parents
from stages import params
from stages.config import Config
from stores.workspace import Workspace

RESULTS = ("metrics.csv", "report.html", "curves", "open-set")
# Of `scan`, of `detect`, and of `detect` in release 0.2.1
VERDICT_COLUMNS = (SCAN_COLUMNS, COLUMNS, COLUMNS[:6])


class Kind(NamedTuple):
    """What an option writes."""

    name: str
    is_earlier: Mapping[str, Callable[[Path], bool]]
    """For each allowed suffix, whether an existing file is an earlier output of this kind."""


def _header(path: Path) -> list[str]:
    """The first row of a CSV file, or nothing if a later row has more cells."""
    with path.open(encoding="utf-8", newline="") as stream:
        rows = csv.reader(stream)
        header = next(rows)
        return header if all(len(row) <= len(header) for row in rows) else []


def _is_verdict_lines(path: Path) -> bool:
    with path.open(encoding="utf-8") as stream:
        rows = map(json.loads, stream)
        return all(isinstance(row, dict) and tuple(row) in VERDICT_COLUMNS for row in rows)


def _is_score_table(path: Path) -> bool:
    header = _header(path)
    if header[:5] != ["path", "split", "label", "class", "auto"]:
        return False
    from pvit.detectors import DETECTORS

    names = (DetectorName.parse(column.partition("/")[2]) for column in header[5:])
    return all(name.source or name.name in DETECTORS for name in names)


def _holds(*marks: bytes) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return all(data.rfind(mark) >= 0 for mark in marks)

    return check


_is_review = _holds(b"<title>Unknown images</title>", b">Detector: ")

VERDICTS = Kind(
    "verdict file",
    {".csv": lambda path: tuple(_header(path)) in VERDICT_COLUMNS, ".jsonl": _is_verdict_lines},
)
SCORES = Kind("score table", {".csv": _is_score_table})
REVIEW = Kind("review page", {".html": _is_review, ".htm": _is_review})
ONNX = Kind("exported bundle", {".onnx": _holds(b"false_alarm_rate", b"calibration_images")})


def check_target(
    target: Path, kind: Kind, inputs: Iterable[str | Path] = (), config: Config | None = None
) -> None:
    """Raise unless `target` is new, empty, or an earlier output of this kind that nothing reads.

    `inputs` are the files and folders that this run reads, and `config` its settings if it has any.
    Every workspace that holds the target, an input or the current folder is protected too.
    """
    if (suffix := target.suffix.lower()) not in kind.is_earlier:
        raise PvitError(f"The name of {target} must end in {' or '.join(kind.is_earlier)}.")
    paths = [Path(each) for each in inputs]
    if cause := _in_use(target, paths, config) or _not_replaceable(target, kind, suffix):
        raise PvitError(f"{target} {cause}, and is not overwritten. Give another name.")
    check_parents(target)


def check_new_bundle(target: Path, inputs: Iterable[str | Path]) -> None:
    """Raise unless `target` is new or an empty folder, and lies in no bundle.

    Not even an earlier output is replaced: it may be deployed, and its examples may be gone.
    """
    from pvit.bundle.writing import check_replaceable

    for folder in (real := target.resolve(), *real.parents):
        if (folder / DETECTOR_FILE).is_file():
            raise PvitError(f"No bundle is changed in place. Give an --output outside {folder}.")
    cause = _in_use(target, [Path(each) for each in inputs], None)
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        cause = cause or "exists"
    if cause:
        raise PvitError(f"{target} {cause}, and is not overwritten. Give another name.")
    check_replaceable(real)


def _in_use(target: Path, inputs: list[Path], config: Config | None) -> str | None:
    if any(_same(target, path) for path in inputs):
        return "is an input of this command"
    workspaces = list(_workspaces([target, Path(), *inputs]))
    if config:
        workspaces.append((config.workspace, config.model_dump(mode="json")))
    for workspace, settings in workspaces:
        if any(_same(target, workspace.root / text) for text in _texts(settings)):
            return f"is an input of the workspace {workspace.root}"
        if any(target.resolve().is_relative_to(own.resolve()) for own in _own_paths(workspace)):
            return f"is kept for the files of the workspace {workspace.root}"
    return None


def _not_replaceable(target: Path, kind: Kind, suffix: str) -> str | None:
    if not os.path.lexists(target):
        return None
    if not target.is_file():
        return "is not a regular file"
    try:
        if not target.stat().st_size or kind.is_earlier[suffix](target):
            return None
    except (ValueError, csv.Error, RecursionError, PvitError):  # It cannot be read as that kind.
        pass
    return f"is no earlier {kind.name}, or has been added to"


def _same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except (OSError, ValueError):  # One is missing, or is a setting that is no path.
        return False


def _workspaces(paths: Iterable[Path]) -> Iterator[tuple[Workspace, params.Settings]]:
    """Those that hold any of the paths. Their settings are not validated: a typo lifts no guard."""
    places = (place for path in paths for place in (path.absolute(), path.resolve()))
    for folder in dict.fromkeys(folder for place in places for folder in (place, *place.parents)):
        try:
            settings = params.read_settings(folder / params.PARAMS_FILE)
        except (OSError, PvitError):
            continue
        if isinstance(data := settings.get("data"), dict) and "id" in data:
            yield Workspace(folder), settings


def _texts(settings: Any) -> Iterator[str]:
    """Every string in the settings, and so every path."""
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _texts(value)


def _own_paths(workspace: Workspace) -> list[Path]:
    """Where a stage would later replace or remove the output."""
    return [
        workspace.shards("any").parent,
        workspace.priors,
        workspace.weights,
        workspace.predictions,
        workspace.scores,
        workspace.bundle,
        workspace.work,
        workspace.root / ".dvc",
        *(workspace.results / name for name in RESULTS),
    ]

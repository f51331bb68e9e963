"""`pack` and `precompute-priors` after 2% of the training images change, against their first run.

python -m benchmarks.changes FOLDER [--prior SPEC]... [--set KEY=VALUE]...
"""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness import PIPELINE, run_command, seconds
from pipeline.arguments import settle
from pipeline.init import create
from pipeline.startup import Overrides
from pipeline.tables import print_table
from pvit.errors import PvitError
from pvit.folders import walk

SHARE = 0.02
COMMANDS = ("pack", "precompute-priors")


def copy_images(folder: Path, target: Path) -> list[Path]:
    """Copy the images alone, and not their permissions, since the copies are moved about."""
    copies = []
    for entry in walk(folder, str(folder)):
        if entry.kind == "image" and (folder / entry.name).is_file():
            (target / entry.name).parent.mkdir(parents=True, exist_ok=True)
            copies.append(shutil.copyfile(folder / entry.name, target / entry.name))
    return copies


def measure(
    folder: Path, scratch: Path, priors: Sequence[str], overrides: Sequence[str]
) -> dict[str, list[float]]:
    """The seconds of each command, for the first run and then for each kind of change."""
    images, root = scratch / "images", scratch / "workspace"
    copies = copy_images(folder, images)
    sets = {path.name: str(path) for path in sorted(images.glob("*/"))}
    train, test = sets.pop("train", str(images / "train")), sets.pop("test", None)
    classes = sorted(Path(train).glob("*/"))
    files = [file for file in copies if file.parent.parent.is_relative_to(train)]
    if len(classes) < 2 or len(files) * SHARE < 1:
        raise PvitError(f"{folder / 'train'} needs 2 class folders and {1 / SHARE:.0f} images.")
    drawn = np.random.default_rng(0).permutation(len(files))[: 3 * round(SHARE * len(files))]
    added, removed, relabelled = ([files[n] for n in part] for part in np.split(drawn, 3))
    held_back = {file: file.rename(scratch / str(number)) for number, file in enumerate(added)}
    ood = [f"{name}={path}" for name, path in sets.items()]
    create(*settle(root, train, test, ood, priors, overrides=overrides))

    def both() -> list[float]:
        run = partial(subprocess.run, cwd=root, check=True)
        return [seconds(partial(run, [PIPELINE, command])) for command in COMMANDS]

    times = {"the first run": both()}
    for file, elsewhere in held_back.items():
        elsewhere.rename(file)
    times["2% added"] = both()
    for file in removed:
        file.unlink()
    times["2% removed"] = both()
    for number, file in enumerate(relabelled):
        own = classes.index(Path(train, file.relative_to(train).parts[0]))
        file.rename(classes[own - 1] / f"relabelled-{number}-{file.name}")
    return times | {"2% relabelled": both()}


def main(
    folder: Annotated[
        Path, typer.Argument(help="Holds train/CLASS/, perhaps test/, and any OOD sets.")
    ],
    prior: Annotated[list[str] | None, typer.Option(metavar="SPEC")] = None,
    overrides: Overrides = None,
) -> None:
    """Change a copy of the images in three ways, and time both commands after each."""
    with tempfile.TemporaryDirectory() as scratch:
        times = measure(folder, Path(scratch), prior or (), overrides or ())
    first = sum(times["the first run"])
    cells = [
        (work, *(f"{figure:.1f}" for figure in (*each, 100 * sum(each) / first)))
        for work, each in times.items()
    ]
    print_table(["in s", *COMMANDS, "% of the first run"], [cells], 1)


if __name__ == "__main__":
    run_command(main)

"""python -m benchmarks.false_alarms FOLDER...: the share of new known images that is flagged.

Each FOLDER is one trial. It holds `fresh/CLASS/FILE`, and one training folder for each kind of
mess, such as `video/CLASS/FILE`. No image of `fresh` may have a copy in those.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import pvit
from benchmarks.harness import run_command
from pipeline.tables import print_table
from stages import bundle, pack, params, priors, score, train
from stores.shards import SourceManifest

COLUMNS = ("groups", "reported", "flagged", "the rarest class", "caught")


def trial(
    images: Path, fresh: Path, unknown: Path | None, seed: int, overrides: list[str]
) -> list[float]:
    """The figures of COLUMNS; all but the first in percent."""
    settings = {
        "seed": seed,
        "image_size": 112,
        "data": {"id": {"train": str(images.absolute())}},
        "score": {"detectors": []},
    }
    with tempfile.TemporaryDirectory() as root:
        merged = params.merge(settings, params.parse_overrides(overrides))
        config = params.validate(merged, Path(root))
        for stage in (pack, priors, train, score):
            stage.run(config)
        manifest, detector = bundle.run(config), pvit.load(config.workspace.bundle)
        packed = SourceManifest.read(config.workspace.shards("train"), "")
    assert manifest is not None

    def flagged(folder: Path) -> list[bool]:
        return [each.verdict == "unknown" for each in detector.stream(sorted(folder.rglob("*.*")))]

    by_class = {name: flagged(fresh / name) for name in manifest.classes}
    rarest = min(by_class, key=lambda name: len(list((images / name).iterdir())))
    shares = (
        manifest.test.alarms / manifest.test.images,
        np.concatenate(list(by_class.values())).mean(),
        np.mean(by_class[rarest]),
        np.mean(flagged(unknown)) if unknown else np.nan,
    )
    return [sum(packed.group_counts.values()), *(100 * float(share) for share in shares)]


def main(
    folders: list[Path],
    kind: Annotated[list[str], typer.Option(help="The name of a training folder.")],
    unknown: Annotated[Path | None, typer.Option(help="Unknown images, for `caught`.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Print each kind's means over the trials, with their standard errors."""
    rows = []
    for name in kind:
        figures = [
            trial(folder / name, folder / "fresh", unknown, seed, overrides or [])
            for seed, folder in enumerate(folders)
        ]
        errors = np.std(figures, axis=0) / np.sqrt(max(len(folders) - 1, 1))
        pairs = zip(np.mean(figures, axis=0), errors, strict=True)
        rows.append((name, *(f"{mean:.1f} ± {error:.1f}" for mean, error in pairs)))
    print_table([f"{len(folders)} trials", *COLUMNS], [rows], left=1)


if __name__ == "__main__":
    run_command(main)

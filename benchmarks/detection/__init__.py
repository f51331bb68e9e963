"""python -m benchmarks detection DATA: how well unknown images are found, on five tasks.

DATA holds the folders that docs/results.md names. Each task has a workspace in `--work`, so a
second run repeats only what has changed.
"""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.detection import development, final, small
from benchmarks.detection.tasks import TASKS, prepare


def main(
    data: Path,
    work: Path = Path(".work/detection"),
    task: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(TASKS)}.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE")] = None,
    develop: Annotated[bool, typer.Option(help="Use held-out classes, and no OOD image.")] = False,
    against: Annotated[
        list[str] | None, typer.Option(help="With --develop: KEY=VALUE of `train` to compare with.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="With --develop: class splits.")] = 3,
    folds: Annotated[int, typer.Option(min=1, help="With --develop: of each class split.")] = 3,
    images: Annotated[int | None, typer.Option(help="With --develop: fit on so few.")] = None,
    deployed: Annotated[bool, typer.Option(help="Measure `scan` and `teach`.")] = False,
    csv: Annotated[Path | None, typer.Option(help="Write every detector's figures here.")] = None,
) -> None:
    if unknown := set(task or ()) - set(TASKS):
        raise typer.BadParameter(f"There is no task {unknown.pop()!r}.")
    configs = {name: prepare(name, data, work, overrides or []) for name in task or TASKS}
    roots = {name: config.workspace.root for name, config in configs.items()}
    if develop and images:
        small.run(configs, images, seeds)
        return
    if develop and not deployed:
        development.run(configs, against or [], seeds, folds)
        return
    for config in configs.values():
        final.run_stages(config)
    if deployed:
        from benchmarks.detection import deployment  # Not above, since it also runs with `-m`.

        (deployment.development if develop else deployment.final)(roots)
    else:
        final.report(configs, csv)

"""The `pipeline` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import logging
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from pipeline import deploy
from pipeline.startup import Overrides, workspace_settings
from pvit.errors import PvitError, is_gpu_full

app = typer.Typer(
    help="Find the images that a classifier should not be trusted on.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
log = logging.getLogger(__name__)


class Command(TyperCommand):
    """Refuses a second value for an option that takes one. Typer would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} takes one value, and was given {count} times.")
        return super().parse_args(ctx, args)


command = partial(app.command, cls=Command)
Guidance = Literal["ce", "ed", "kl"]


@command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="The new workspace.")],
    train: Annotated[
        list[str] | None, Option(metavar="PATH", help="Known images, by class. Repeatable.")
    ] = None,
    test: Annotated[
        list[str] | None, Option(metavar="PATH", help="Known images to test on. Repeatable.")
    ] = None,
    ood: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="Unknown images.")] = None,
    prior: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="[NAME=]LIBRARY/MODEL[@WEIGHTS], as timm/resnet18.a1_in1k."),
    ] = None,
    recipe: Annotated[str | None, Option(metavar="NAME", help="Such as paper.")] = None,
    overrides: Overrides = None,
) -> None:
    """Make a workspace for your images, or without any for the embedded example."""
    from pipeline.arguments import settle
    from pipeline.init import create

    create(*settle(folder.resolve(), train, test, ood or (), prior or (), recipe, overrides or ()))
    log.info("Made the workspace %s. Run `dvc repro` in it.", folder)


@command()
def upgrade(overrides: Overrides = None) -> None:
    """Bring params.yaml and dvc.yaml up to this release. Here --set is written to params.yaml."""
    from pipeline import upgrade

    with workspace_settings(overrides) as config:
        upgrade.run(config.workspace.root, overrides or ())


@command()
def fetch(
    names: Annotated[list[str] | None, Argument(help="Default: those in data.fetch.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write named data sets, such as cifar10-train, to datasets/NAME.tar."""
    from stages import fetch

    with workspace_settings(overrides) as config:
        fetch.run(config, names or None)


@command()
def pack(
    sources: Annotated[list[str] | None, Argument(help="train, test or ood-NAME.")] = None,
    overrides: Overrides = None,
) -> None:
    """Pack the images into WebDataset shards, and cut the splits."""
    from stages import pack

    with workspace_settings(overrides, update_deps=not sources) as config:
        pack.run(config, sources or None)


@command()
def precompute_priors(
    names: Annotated[list[str] | None, Argument(help="Priors by name. Default: all.")] = None,
    overrides: Overrides = None,
) -> None:
    """Run the priors over every split, into Zarr stores."""
    from stages import priors

    with workspace_settings(overrides, parallel=True, update_deps=True) as config:
        priors.run(config, names or None)


@command()
def train(
    predict: Annotated[bool, Option(help="Then run `pipeline predict`.")] = True,
    overrides: Overrides = None,
) -> None:
    """Train PViT from the images and the prior's stored logits."""
    from stages import train

    with workspace_settings(overrides, parallel=True) as config:
        train.run(config, predict)


@command()
def predict(overrides: Overrides = None) -> None:
    """Run the trained networks over every split, into Zarr stores."""
    from stages import predict

    with workspace_settings(overrides, parallel=True) as config:
        predict.run(config)


@command()
def score(
    guidance: Annotated[Guidance | None, Option(help="Show only this guidance of PViT.")] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Also write each image's scores.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Score every detector, and print AUROC and FPR95 for each OOD set."""
    from pipeline.tables import print_scores
    from pipeline.targets import SCORES, check_target
    from stages import score

    with workspace_settings(overrides, update_deps=True) as config:
        if export:
            check_target(export, SCORES, config=config)
        print_scores(score.run(config), guidance or config.score.guidance)
        if export:
            score.export(config, export)


@command()
def compare(
    first: Annotated[Path, Argument(metavar="A", help="A workspace that has been scored.")],
    second: Annotated[Path, Argument(metavar="B", help="Another.")],
    ood: Annotated[
        list[str] | None, Option(metavar="NAME", help="Use only this OOD set. Repeatable.")
    ] = None,
) -> None:
    """Set two workspaces side by side for each detector, with paired intervals."""
    from pipeline.tables import print_comparison
    from stages import compare, params

    print_comparison(compare.run(params.load(first), params.load(second), ood or ()), first, second)


@command()
def report(overrides: Overrides = None) -> None:
    """Write results/report.html, and its table as Markdown and LaTeX."""
    from stages import report

    with workspace_settings(overrides) as config:
        print(report.run(config))


@command()
def open_set(
    benchmarks: Annotated[
        list[str] | None,
        Argument(help="cifar10, cifar+10, cifar+50 or tiny-imagenet. Default: seeded splits."),
    ] = None,
    known: Annotated[int | None, Option(help="Known classes in each seeded split.")] = None,
    splits: Annotated[int, Option(min=1, help="How many splits to run.")] = 5,
    overrides: Overrides = None,
) -> None:
    """Treat some classes as unknown, and report accuracy, AUROC and OSCR over several splits."""
    from pipeline.tables import print_open_set
    from stages import open_set

    with workspace_settings(overrides) as config:
        print_open_set(open_set.run(config, benchmarks or (), known, splits))


for function in deploy.COMMANDS:
    command()(function)


def _leave_objects() -> None:
    """Skip the slow garbage collection at exit. Close stderr, where Triton would report leaks."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    """Print an error of the user's or of the machine in a line or two, with no traceback."""
    # Loading torch makes a million objects. Searching them for cycles, while they are made and
    # again at exit, would take a second of each command.
    gc.set_threshold(50_000)
    atexit.register(_leave_objects)
    handler = logging.StreamHandler()
    for package in ("pipeline", "stages", "stores", "pvit"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        logger.addHandler(handler)
        logger.propagate = False
    try:
        app()
    except PvitError as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        if not is_gpu_full(error):
            raise
        sys.exit(
            "Error: The GPU ran out of memory. Free some, or use the CPU with runtime.device or "
            "`detect --device`. Detectors need less at a lower score.bank_size."
        )
    except OSError as error:
        file = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{file}")

"""The commands that make a bundle and use it."""

import logging
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pipeline.startup import Overrides, workspace_settings
from pvit.errors import PvitError

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle
    from pvit.networks.factories import Factories
    from stages.detect import Outcome

log = logging.getLogger(__name__)

BundleFolder = Annotated[
    Path, Argument(metavar="BUNDLE", help="The folder that `pipeline bundle` wrote.")
]
Factory = Annotated[
    list[str] | None,
    Option(metavar="FILE.py:NAME", help="Your own model, transform or detector, if it has one."),
]
Paths = Annotated[
    list[str], Argument(metavar="PATH...", help="Images, folders, archives, shards or lists.")
]
Output = Annotated[
    Path | None, Option(metavar="FILE", help="Write .csv or .jsonl, and print no table.")
]
NewBundle = Annotated[Path, Option(metavar="NEW", help="The new bundle's folder.")]
Rate = Annotated[float | None, Option(metavar="RATE", help="Such as 0.01. Default: the bundle's.")]
Html = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write a page to review the unknown images.")
]
Workspace = Annotated[
    Path | None, Option(metavar="DIR", help="The workspace whose training images the page shows.")
]
Train = Annotated[
    list[Path] | None, Option(metavar="FOLDER", help="Or the folder of those images. Repeatable.")
]
FailOnUnknown = Annotated[
    bool, Option("--fail-on-unknown", help="Exit with 3 unless every image is known.")
]
Device = Annotated[str, Option(help="auto, or a torch device.")]
Precision = Annotated[str, Option(help="auto, float32 or bfloat16.")]
Backend = Annotated[str, Option(help="What runs the networks on a CPU: auto, torch or openvino.")]
BatchSize = Annotated[int | None, Option(min=1, help="Default: by the device.")]


def bundle(overrides: Overrides = None) -> None:
    """Write the calibrated detector to artifacts/bundle."""
    from pipeline.tables import print_bundle
    from stages import bundle

    with workspace_settings(overrides, update_deps=True) as config:
        if (manifest := bundle.run(config)) is None:
            return
    print_bundle(manifest, config.workspace.bundle.relative_to(config.workspace.root))


def detect(
    folder: BundleFolder,
    paths: Paths,
    output: Output = None,
    false_alarm_rate: Rate = None,
    html: Html = None,
    workspace: Workspace = None,
    train: Train = None,
    fail_on_unknown: FailOnUnknown = False,
    device: Device = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    batch_size: BatchSize = None,
    factory: Factory = None,
) -> None:
    """Say which images are unknown, each by itself, at a chosen false-alarm rate."""
    from pipeline.judging import Job
    from pvit.progress import progress
    from stages.detect import Tally, run

    job = Job(folder, paths, output, html, workspace, train or [], fail_on_unknown)
    job.check(false_alarm_rate)
    loaded = _load(folder, device, precision, backend, factory)
    tally = Tally(loaded.rate(false_alarm_rate), len(loaded.calibration))

    def judge() -> Iterable["Outcome"]:
        judged = run(loaded, paths, tally, batch_size, bool(html))
        # A table that scrolls in the terminal is its own sign of progress.
        return progress("detect", judged) if output or not sys.stdout.isatty() else judged

    job.run(loaded, tally, judge, grouped=False)


def scan(
    folder: BundleFolder,
    paths: Paths,
    output: Output = None,
    false_alarm_rate: Rate = None,
    false_discovery_rate: Annotated[
        float | None,
        Option(metavar="RATE", help="Instead: the share of flagged images that may be known."),
    ] = None,
    html: Html = None,
    workspace: Workspace = None,
    train: Train = None,
    fail_on_unknown: FailOnUnknown = False,
    device: Device = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    batch_size: BatchSize = None,
    factory: Factory = None,
) -> None:
    """Judge a batch of images together, and group the unknown ones into kinds."""
    from pipeline.judging import Job
    from pvit.bundle.scanning import check_rates
    from stages.detect import Tally, scan

    job = Job(folder, paths, output, html, workspace, train or [], fail_on_unknown)
    job.check(false_alarm_rate)
    check_rates(*(rates := (false_alarm_rate, false_discovery_rate)))
    loaded, tally = _load(folder, device, precision, backend, factory), Tally()
    loaded.require_rows("scan")
    judge = partial(scan, loaded, paths, tally, batch_size, bool(html), *rates)
    job.run(loaded, tally, judge, grouped=True)


def teach(
    folder: BundleFolder,
    output: NewBundle,
    unknown: Annotated[
        list[str] | None, Option(metavar="PATH", help="Unknown images. Repeatable.")
    ] = None,
    known: Annotated[
        list[str] | None, Option(metavar="PATH", help="Known images, by class. Repeatable.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option(metavar="FILE.csv", help="The review page's marks. Repeatable.")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    factory: Factory = None,
) -> None:
    """Write a new bundle that has also learnt your examples."""
    from stages.common.examples import by_class, unlabelled

    unknown, known, labels = unknown or [], known or [], labels or []
    if not (inputs := [*unknown, *known, *labels]):
        raise PvitError("There is nothing to teach. Give --unknown, --known or --labels.")
    _check_new_bundle(output, folder, inputs)
    loaded = _load(folder, device, precision, backend, factory)
    _save(loaded.teach(unlabelled(unknown), by_class(known, loaded.classes), labels), output)


def calibrate(
    folder: BundleFolder,
    paths: Paths,
    output: NewBundle,
    device: Device = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    factory: Factory = None,
) -> None:
    """Write a new bundle whose threshold comes from a random sample of known images."""
    from stages.common.examples import unlabelled

    _check_new_bundle(output, folder, paths)
    _save(_load(folder, device, precision, backend, factory).calibrate(unlabelled(paths)), output)


def _load(
    folder: Path, device: str, precision: str, backend: str, factory: list[str] | None
) -> "Bundle":
    import pvit

    return pvit.load(folder, device, precision, _factories(factory), backend)


def _check_new_bundle(output: Path, folder: Path, inputs: list[str]) -> None:
    from pipeline.targets import check_new_bundle
    from stages.detect import check_paths

    check_paths(inputs)
    check_new_bundle(output, [folder, *inputs])


def _save(new: "Bundle", output: Path) -> None:
    from pipeline.verdicts import printable

    new.save(output)
    print(*map(printable, str(new.changes).splitlines()), sep="\n")
    log.info("Wrote %s.", printable(str(output)))


def export_onnx(
    folder: BundleFolder,
    target: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    factory: Factory = None,
) -> None:
    """Write a bundle as one ONNX graph, from pixels to class, score, p-value and confidence."""
    from pipeline.targets import ONNX, check_target

    check_target(target, ONNX, [folder])
    from pvit.onnx import export

    export(folder, target, _factories(factory))
    log.info("Wrote %s; ONNX Runtime agrees with PyTorch on it.", target)


def _factories(names: Sequence[str] | None) -> "Factories":
    from pvit.networks.factories import import_factory

    return dict(map(import_factory, names or ()))


COMMANDS = (bundle, detect, scan, teach, calibrate, export_onnx)

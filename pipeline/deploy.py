"""The commands that make a bundle and use it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Exit, Option

from pipeline.startup import Overrides, workspace_settings
from pvit.errors import PvitError
from pvit.files import replacing

if TYPE_CHECKING:
    from pvit.bundle.detecting import Detection
    from pvit.networks.factories import Factories
    from stages.detect import Tally

log = logging.getLogger(__name__)

# 1 is a fault, and 2 a misspelt command line.
NOT_ALL_KNOWN = 3

BundleFolder = Annotated[
    Path, Argument(metavar="BUNDLE", help="The folder that `pipeline bundle` wrote.")
]
Factory = Annotated[
    list[str] | None,
    Option(metavar="FILE.py:NAME", help="Your own model, transform or detector, if it has one."),
]


def bundle(overrides: Overrides = None) -> None:
    """Write the calibrated detector to artifacts/bundle."""
    from pipeline.tables import print_bundle
    from stages import bundle

    with workspace_settings(overrides) as config:
        if (manifest := bundle.run(config)) is None:
            return
    print_bundle(manifest, config.workspace.bundle.relative_to(config.workspace.root))


def detect(
    folder: BundleFolder,
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Images, folders, archives, shards or lists.")
    ],
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write .csv or .jsonl, and print no table.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, Option(metavar="RATE", help="Such as 0.01. Default: the bundle's.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a gallery of the unknown images.")
    ] = None,
    workspace: Annotated[
        Path | None, Option(metavar="DIR", help="Where the gallery finds the training images.")
    ] = None,
    fail_on_unknown: Annotated[
        bool, Option("--fail-on-unknown", help="Exit with 3 unless every image is known.")
    ] = False,
    device: Annotated[str, Option(help="auto, or a torch device.")] = "auto",
    precision: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    batch_size: Annotated[int | None, Option(min=1, help="Default: by the device.")] = None,
    factory: Factory = None,
) -> None:
    """Say which images are unknown, at a chosen false-alarm rate."""
    import pvit
    from pipeline.targets import GALLERY, VERDICTS, check_target
    from pipeline.verdicts import print_verdicts, write_verdicts
    from pvit.calibration import needed
    from pvit.progress import progress
    from stages.detect import Tally, check_paths, run

    check_paths(paths)
    if false_alarm_rate is not None:
        needed(false_alarm_rate)
    if workspace and not html:
        raise PvitError("--workspace serves the gallery: give --html FILE.html too.")
    targets = {target: kind for target, kind in ((html, GALLERY), (output, VERDICTS)) if target}
    for target, kind in targets.items():
        check_target(target, kind, [*paths, folder, workspace or folder])
    with ExitStack() as files:

        def create(target: Path) -> TextIO:
            path = files.enter_context(replacing(target))
            return files.enter_context(path.open("w", encoding="utf-8", newline=""))

        page = create(html) if html else None
        table = create(output) if output else None
        loaded = pvit.load(folder, device, precision, _factories(factory))
        tally = Tally(loaded.rate(false_alarm_rate), len(loaded.calibration))
        gallery = None
        if page:
            from stages.detect.gallery import Gallery

            gallery = Gallery(loaded, folder, workspace)

        def results() -> Iterator["Detection"]:
            judged = run(loaded, paths, tally, batch_size)
            # A table that scrolls in the terminal is its own sign of progress.
            shown = progress("detect", judged) if table or not sys.stdout.isatty() else judged
            for result, image in shown:
                if gallery:
                    gallery.add(result, image)
                yield result

        if output and table:
            write_verdicts(table, output.suffix, results())
        else:
            print_verdicts(results(), loaded.classes)
            sys.stdout.flush()
        _check_some_were_judged(tally, list(targets))
        if page and gallery:
            page.write(gallery.render(tally))
    log.info("\n".join(tally.summary()))
    if tally.faults:
        raise PvitError(_faults(tally))
    if fail_on_unknown and tally.verdicts["known"] < tally.verdicts.total():
        raise Exit(NOT_ALL_KNOWN)


def _faults(tally: "Tally") -> str:
    from pipeline.verdicts import printable

    others = f" ({len(tally.faults) - 1} more PATHs are empty or broken.)"
    return printable(tally.faults[0]) + others * (len(tally.faults) > 1)


def _check_some_were_judged(tally: "Tally", targets: Sequence[Path]) -> None:
    """Raise, and so write nothing, if there are no rows, or only errors to replace verdicts."""
    if not targets or tally.verdicts["known"] or tally.verdicts["unknown"]:
        return
    if earlier := [str(path) for path in targets if path.exists() and path.stat().st_size]:
        cause = _faults(tally) if tally.faults else "Each has an error; omit the output to see why."
        raise PvitError(f"No image was judged, so this run keeps {' and '.join(earlier)}. {cause}")
    if not tally.verdicts.total():
        raise PvitError(_faults(tally))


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


COMMANDS = (bundle, detect, export_onnx)

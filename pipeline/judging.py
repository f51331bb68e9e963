"""What `detect` and `scan` share: the checks before, and the table, page and summary after."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from typer import Exit

from pipeline.targets import REVIEW, VERDICTS, check_target
from pipeline.verdicts import print_verdicts, printable, write_verdicts
from pvit.calibration import needed
from pvit.errors import PvitError
from pvit.files import replacing
from stages.detect import Outcome, Tally, check_paths

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle
    from pvit.bundle.results import Detection
    from stages.detect.review import Review

log = logging.getLogger(__name__)

# 1 is a fault, and 2 a misspelt command line.
NOT_ALL_KNOWN = 3


@dataclass(frozen=True)
class Job:
    folder: Path
    paths: list[str]
    output: Path | None
    html: Path | None
    workspace: Path | None
    train: list[Path]
    fail_on_unknown: bool

    def check(self, false_alarm_rate: float | None) -> None:
        """Find what faults can be found before the bundle loads."""
        check_paths([*self.paths, *map(str, self.train)])
        if false_alarm_rate is not None:
            needed(false_alarm_rate)
        if (self.workspace or self.train) and not self.html:
            option = "--workspace" if self.workspace else "--train"
            raise PvitError(f"{option} serves the review page: give --html FILE.html too.")
        if self.workspace and self.train:
            raise PvitError("Give --workspace or --train, but not both.")
        inputs = [*map(Path, self.paths), *self.train, self.folder, self.workspace or self.folder]
        for target, kind in ((self.html, REVIEW), (self.output, VERDICTS)):
            if target:
                check_target(target, kind, inputs)

    def run(
        self, bundle: "Bundle", tally: Tally, judge: Callable[[], Iterable[Outcome]], grouped: bool
    ) -> None:
        """`judge` does the long work, and fills `tally`. It starts once the outputs are open."""
        with ExitStack() as files:

            def create(target: Path) -> TextIO:
                path = files.enter_context(replacing(target))
                return files.enter_context(path.open("w", encoding="utf-8", newline=""))

            page, table = (create(each) if each else None for each in (self.html, self.output))
            review = self._review(bundle) if page else None
            results = _results(judge(), review)
            if self.output and table:
                write_verdicts(table, self.output.suffix, results, grouped)
            else:
                print_verdicts(results, bundle.classes, grouped)
                sys.stdout.flush()
            _check_some_were_judged(tally, [each for each in (self.html, self.output) if each])
            if page and review:
                page.write(review.render(tally))
        log.info("\n".join(tally.summary()))
        if tally.faults:
            raise PvitError(_faults(tally))
        if self.fail_on_unknown and tally.verdicts["known"] < tally.verdicts.total():
            raise Exit(NOT_ALL_KNOWN)

    def _review(self, bundle: "Bundle") -> "Review":
        from stages.detect.review import Review
        from stages.detect.training import find_training

        training = find_training(bundle, self.folder, self.workspace, self.train)
        return Review(bundle, self.paths, training)


def _results(judged: Iterable[Outcome], review: "Review | None") -> Iterator["Detection"]:
    for each in judged:
        if review:
            review.add(each)
        yield each.result


def _faults(tally: Tally) -> str:
    others = f" ({len(tally.faults) - 1} more PATHs are empty or broken.)"
    return printable(tally.faults[0]) + others * (len(tally.faults) > 1)


def _check_some_were_judged(tally: Tally, targets: Sequence[Path]) -> None:
    """Raise, and so write nothing, if there are no rows, or only errors to replace verdicts."""
    if not targets or tally.verdicts["known"] or tally.verdicts["unknown"]:
        return
    if earlier := [str(path) for path in targets if path.exists() and path.stat().st_size]:
        cause = _faults(tally) if tally.faults else "Each has an error; omit the output to see why."
        raise PvitError(f"No image was judged, so this run keeps {' and '.join(earlier)}. {cause}")
    if not tally.verdicts.total():
        raise PvitError(_faults(tally))

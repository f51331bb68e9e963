"""The score table in the terminal. Names are printed as text, never as markup."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from pipeline.verdicts import printable
from pvit.bundle.format import BundleManifest
from stages.compare import Comparison, Difference
from stores.scores import GUIDED, Scores

CLASSES_SHOWN = 20


def print_table(
    header: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], left: int
) -> None:
    """The first `left` columns are text and the rest figures. No cell is ever cut to fit."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < left else "right", no_wrap=True)
    for rows in groups:
        for row in rows:
            table.add_row(*row)
        table.add_section()
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def print_scores(scores: Scores, guidance: str | None) -> None:
    """With `guidance`, the other guidances' rows are left out."""
    shown = [*scores.ood_sets, "mean"]
    lines = [
        (
            *key,
            *(f"{100 - row.fpr95:5.1f}% /{row.auroc:5.1f}" for row in rows if row.ood_set in shown),
        )
        for key, rows in groupby(scores.rows, lambda row: (row.network, row.detector))
        if not (guidance and key[1] in GUIDED and key[1] != f"pge-{guidance}")
    ]
    if lines:
        print("Catches N% of the unknown images at 5% false alarms (100 - FPR95) / AUROC\n")
        groups = (group for _, group in groupby(lines, lambda line: (line[0], line[1] == "auto")))
        print_table(["network", "detector", *shown], groups, left=2)
        print()
    else:
        print("No OOD set is listed, so detection is not measured. The bundle needs none.\n")
    for name, accuracy in scores.accuracy.items():
        agreement = scores.agreement.get(name)
        same = f"; agrees with its prior on {agreement['test']:.1f}% of `test`" if agreement else ""
        print(f"{name}: accuracy {accuracy:.1f}%{same}")
    print(f"\nauto = {scores.choice.formula}\n{scores.choice.reason}")


def print_comparison(comparison: Comparison, first: Path, second: Path) -> None:
    def cells(figure: Difference) -> list[str]:
        before, after, low, high = figure
        mark = "*" if low > 0 or high < 0 else " "
        change = f"{after - before:+.1f} [{low:+.1f}, {high:+.1f}]{mark}"
        return [f"{before:.1f}", f"{after:.1f}", change]

    print(printable(f"A is {first}, and B is {second}."), *comparison.notes, sep="\n")
    print(f"\nIn percent; the mean over {', '.join(comparison.ood_sets)}\n")
    lines = [(n, d, *cells(auroc), *cells(fpr95)) for n, d, auroc, fpr95 in comparison.lines]
    groups = (group for _, group in groupby(lines, lambda line: (line[0], line[1] == "auto")))
    header = ["network", "detector", "AUROC A", "B", "B - A", "FPR95 A", "B", "B - A"]
    print_table(header, groups, left=2)
    print("\nBrackets hold the paired 95% interval. A * marks those that exclude zero.")


def print_bundle(manifest: BundleManifest, folder: Path) -> None:
    rate, threshold, choice = manifest.false_alarm_rate, manifest.threshold, manifest.choice
    print(f"{folder}: {choice.formula}")
    if manifest.expectation:
        print(manifest.expectation)
    if threshold and threshold.reason:
        print(threshold.reason)
    print(f"Calibrated on {manifest.calibration_images:,} images for {100 * rate:g}% false alarms.")
    print(f"False alarms on `test`: {manifest.test}.")
    if len(by_class := sorted(manifest.test_by_class.items(), key=lambda item: -item[1].low)) > 1:
        rows = [(printable(name), str(alarms)) for name, alarms in by_class[:CLASSES_SHOWN]]
        print()
        print_table(["class", "false alarms"], [rows], left=2)
        if len(by_class) > CLASSES_SHOWN:
            print(f"These are the highest of {len(by_class):,}; {manifest.FILE} has every class.")
    if choice.rare:
        print(f"\n{printable(str(choice.rare))}")


def print_open_set(summary: Mapping[tuple[str, str, str], Mapping[str, float]]) -> None:
    names = {"accuracy": "accuracy", "auroc": "AUROC", "oscr": "OSCR"}
    lines = [
        (*key, *(f"{figures[name]:.1f} ± {figures[f'{name}_std']:.1f}" for name in names))
        for key, figures in summary.items()
    ]
    print("Mean ± deviation over the splits, in percent\n")
    groups = (group for _, group in groupby(lines, lambda line: line[:2]))
    print_table(["benchmark", "network", "detector", *names.values()], groups, left=3)

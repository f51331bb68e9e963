"""python -m benchmarks.confidence WORKSPACE...: how well `confidence` tells mistakes apart.

Each workspace must have run up to `score`. Nothing is written.
"""

from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.harness import run_command
from pipeline.tables import print_table
from pvit.errors import PvitError
from pvit.metrics import auroc
from stages import params
from stages.common.catalog import Catalog
from stages.common.confidence import measure_confidence
from stages.common.scores import current_scores

BINS = 10
COLUMNS = ("AUROC: confidence", "softmax", "OOD score", "ECE: softmax", "confidence")


def calibration_error(probabilities: np.ndarray, is_correct: np.ndarray) -> float:
    """ECE in percent: the mean gap between probability and accuracy, in bins of equal count."""
    gaps = (probabilities - is_correct)[np.argsort(probabilities)]
    return 100 * sum(abs(part.sum()) for part in np.array_split(gaps, BINS)) / len(gaps)


def row(workspace: Path) -> list[str]:
    catalog = Catalog(params.load(workspace))
    measured = measure_confidence(catalog, current_scores(catalog))
    if measured is None or measured.is_correct.all():
        raise PvitError(f"{workspace} has no mistakes on labelled test images to rank.")
    right, softmax = measured.is_correct, expit(measured.odds)
    ranked = (measured.confidence, softmax, measured.ood_score)
    figures = [auroc(values[right], values[~right]) for values in ranked]
    figures += [calibration_error(values, right) for values in (softmax, measured.confidence)]
    counts = (measured.fitted_on, len(right), (~right).sum())
    return [workspace.name, *map(str, counts), *(f"{figure:.2f}" for figure in figures)]


def main(workspaces: list[Path]) -> None:
    """Print the AUROC of right against wrong answers, and the calibration error, in percent."""
    header = ["workspace", "fitted on", "measured on", "mistakes", *COLUMNS]
    print_table(header, [map(row, workspaces)], left=1)


if __name__ == "__main__":
    run_command(main)

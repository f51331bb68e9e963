"""What the tests of bundles, `detect` and ONNX share."""

import re
import shutil
from pathlib import Path

import pytest

import pvit
from pvit.fitting import auto
from stages import bundle, params
from stages.common.catalog import Catalog
from stages.common.rows import open_fitter
from stages.common.scores import choice_inputs

PAGE = Path(__file__).parents[1] / "docs" / "deployment.md"


def examples(language, onnx):
    """The code blocks of the manual's page, either those on ONNX or the others."""
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    return [block for block in blocks if ("onnx" in block) == onnx]


def bundled_copy(config, folder, detector=None):
    """The Config of a copy of a scored workspace, with its bundle."""
    shutil.copytree(config.workspace.root, folder)
    config = params.load(folder, [f"bundle.detector={detector}"] if detector else [])
    if detector:
        catalog = Catalog(config)
        choice = auto.choose(open_fitter(catalog), detector, config.seed, choice_inputs(catalog))
        choice.write(config.workspace.scores / "choice")
    bundle.run(config)
    return config


def load(config):
    return pvit.load(config.workspace.bundle, "cpu", "float32")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def paths_of(config, split):
    return Catalog(config).store(Catalog(config).guide, split).column("paths").tolist()


def threshold_paths(config, loaded):
    threshold = loaded.manifest.threshold
    paths = paths_of(config, threshold.split)
    return [paths[row] for row in threshold.rows]


def scores_of(results):
    return [each.score for each in results]


def close(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-3)

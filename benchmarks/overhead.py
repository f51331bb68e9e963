"""`dvc repro` on the embedded data, against the same stages in one warm process."""

import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import stages
from benchmarks.harness import Options, in_turns, seconds
from pipeline.arguments import settle
from pipeline.init import create
from stages import bundle, pack, priors, report, score, train

COLUMNS = ("time",)
# Each row's process imports its module, and those of the rows above it.
IMPORTS = {
    "the settings": "pipeline.main, stages.params",
    "those, Zarr and torch": "zarr, torch",
    "those and timm, with torchvision and torch._dynamo": "timm",
}
LIKE_A_COMMAND = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)"


def run(options: Options) -> Iterator[tuple[str, float]]:
    roots: list[Path] = []
    for module in pkgutil.walk_packages(stages.__path__, "stages."):
        import_module(module.name)

    def workspace() -> Path:
        return Path(tempfile.mkdtemp(dir=options.folder))

    def compute() -> None:
        config, comment = settle(workspace(), overrides=[f"runtime.device={options.device}"])
        create(config, comment)
        for stage in (pack.run, priors.run, train.run, score.run, report.run, bundle.run):
            stage(config)

    def repro() -> None:
        roots.append(workspace())
        create(*settle(roots[-1], overrides=[f"runtime.device={options.device}"]))
        _command(roots[-1], "dvc", "repro")

    inside, whole = in_turns(options.repeats, compute, repro)
    yield "`dvc repro`", whole
    yield "its stages in one warm process", inside
    yield "the difference: start-up and bookkeeping", whole - inside
    yield "DVC alone, with commands that do nothing", _dvc_alone(roots[-1], workspace())
    code = LIKE_A_COMMAND
    for name, modules in IMPORTS.items():
        code += f"; import {modules}"
        start = partial(_command, options.folder, "python", "-c", code)
        yield f"a process that loads {name}", in_turns(options.repeats, start)[0]
    show_help = partial(_command, options.folder, "pipeline", "--help")
    yield "`pipeline --help`", in_turns(9, show_help)[0]


def _dvc_alone(finished: Path, root: Path) -> float:
    """The outputs are there already, and DVC has yet to hash them and copy them to its cache."""
    unknown_to_dvc = shutil.ignore_patterns("dvc.lock", "cache", "tmp")
    shutil.copytree(finished, root, ignore=unknown_to_dvc, dirs_exist_ok=True)
    file = root / "dvc.yaml"
    file.write_text(re.sub("cmd: .*", "cmd: exit 0", file.read_text()))
    return seconds(partial(_command, root, "dvc", "repro"))


def _command(folder: Path, *words: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)

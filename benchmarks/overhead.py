"""`dvc repro` on the embedded data, against the same stages in one warm process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Comparison, Options, in_turns
from pipeline.arguments import settle
from pipeline.init import create
from stages import bundle, pack, priors, report, score, train
from stages.config import Config


def run(options: Options) -> Iterator[Comparison]:
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }

    def workspace() -> Config:
        root = Path(tempfile.mkdtemp(dir=options.folder))
        config, comment = settle(root, overrides=[f"runtime.device={options.device}"])
        create(config, comment)
        return config

    def compute() -> None:
        config = workspace()
        for stage in (pack.run, priors.run, train.run, score.run, report.run, bundle.run):
            stage(config)

    def command(*words: str, folder: Path = options.folder) -> None:
        subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)

    def repro() -> None:
        command("dvc", "repro", folder=workspace().workspace.root)

    inside, whole = in_turns(options.repeats, compute, repro)
    yield (
        f"its compute alone, so start-up and bookkeeping take {whole - inside:.0f} s",
        inside,
        whole,
    )
    bare, ours = in_turns(
        9, lambda: command("python", "-c", ""), lambda: command("pipeline", "--help")
    )
    yield "`pipeline --help`, against starting Python", bare, ours

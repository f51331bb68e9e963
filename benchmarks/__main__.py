"""python -m benchmarks [NAME]... [--device cuda] [--scale 50] [--repeats 3]

python -m benchmarks detection DATA has options of its own.
"""

import logging
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.harness import Options, run_command
from pipeline.tables import print_table
from pvit.hardware import Hardware

UNITS = {
    "precompute": "s",
    "backends": "s",
    "training": "s",
    "detectors": "s",
    "detect": "s",
    "profile": "s",
    "precision": "%",
    "overhead": "s",
    "commands": "s",
    "copies": "s",
    "memory": "MB",
}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(UNITS)}.")] = None,
    device: str = "auto",
    precision: str = "auto",
    scale: Annotated[float, typer.Option(help="Multiplies the number of images or rows.")] = 1.0,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    bundle: Annotated[Path, typer.Option(help="One in its workspace.")] = Path("artifacts/bundle"),
) -> None:
    """Time pvit and the other side in turns, and print their medians and the ratio."""
    if unknown := set(names or ()) - set(UNITS):
        raise typer.BadParameter(f"There is no benchmark {unknown.pop()!r}.")
    hardware = Hardware.choose(device, precision)
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)  # Timing waits for the current device.
    print(f"On {hardware}, with {os.cpu_count()} cores; work in turns takes medians of {repeats}.")
    for name in names or UNITS:
        module = import_module(f"benchmarks.{name}")
        with tempfile.TemporaryDirectory() as folder:
            options = Options(Path(folder), str(hardware.device), scale, repeats, bundle, precision)
            rows = list(module.run(options))
        if not (columns := getattr(module, "COLUMNS", None)):
            columns = ("other", "ours", "other / ours")
            rows = [(work, theirs, ours, theirs / ours) for work, theirs, ours in rows]
        cells = [(work, *(f"{figure:.4g}" for figure in figures)) for work, *figures in rows]
        print()
        print_table([f"{name}, in {UNITS[name]}", *columns], [cells], 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["detection"]:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("stages").setLevel(logging.INFO)
        run_command(import_module(f"benchmarks.{sys.argv.pop(1)}").main)
    else:
        run_command(main)

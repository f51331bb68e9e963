"""python -m benchmarks.gpu: the `gpu` tests, then the benchmarks, in ten minutes at most.

It makes its own images and random weights, and prints the table for docs/performance.md.
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Annotated

import torch
import typer

import pvit
from benchmarks.harness import Options, run_command, write_photos, write_weights
from pvit.hardware import Hardware

CHECKOUT = Path(__file__).parents[1]
SECONDS = 580
# The quickest come first, so that a slow machine loses the fewest. Each has its own scale.
SCALES = {"detect": 1, "training": 4, "precompute": 4, "detectors": 1}


def main(
    device: str = "cuda",
    scale: Annotated[float, typer.Option(help="Multiplies the number of images or rows.")] = 1.0,
    only: Annotated[str | None, typer.Option(hidden=True)] = None,
    folder: Annotated[Path, typer.Option(hidden=True)] = Path(),
) -> None:
    """Test and time pvit on a GPU. The exit code is 1 if any part failed or ran out of time."""
    if only:
        return print_rows(only, Options(folder, device, scale * SCALES[only], 1, folder / "bundle"))
    deadline, hardware = time.monotonic() + SECONDS, Hardware.choose(device)
    on_cuda = hardware.device.type == "cuda"
    name = torch.cuda.get_device_name(hardware.device) if on_cuda else hardware.device.type
    tests, outcome = _python(deadline, "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider")
    print(tests, file=sys.stderr)
    outcomes, summary = [outcome], tests.strip().rpartition("\n")[2]
    print(f"On {name} ({hardware}), with {os.cpu_count()} cores and torch {torch.__version__}.")
    print(f"The `gpu` tests: {outcome or summary}.\n")
    print("| benchmark | work | theirs, in s | ours, in s | ratio |\n|---|---|---|---|---|")
    for benchmark in SCALES:
        with tempfile.TemporaryDirectory() as scratch:
            given = f"--device={device}", f"--scale={scale}", f"--folder={scratch}"
            rows, outcome = _python(deadline, "benchmarks.gpu", f"--only={benchmark}", *given)
        print(rows + (f"| `{benchmark}` | {outcome} | | | |\n" if outcome else ""), end="")
        outcomes.append(outcome)
    raise typer.Exit(int(any(outcomes)))


def print_rows(benchmark: str, options: Options) -> None:
    if options.hardware.device.type == "cuda":
        torch.cuda.set_device(options.hardware.device)  # Timing waits for the current device.
    if benchmark == "detect":
        photos = write_photos(options.folder / "known", 120, (256, 192))
        weights = write_weights(options.folder, "vit_small_patch16_224", num_classes=0)
        prior = f"vit_small_patch16_224@{weights}"
        bundle = pvit.fit(photos, priors=prior, find_copies=False, device=options.device)
        bundle.save(options.bundle)
    for work, theirs, ours in import_module(f"benchmarks.{benchmark}").run(options):
        row = f"| `{benchmark}` | {work} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f} |"
        print(row, flush=True)


def _python(deadline: float, module: str, *arguments: str) -> tuple[str, str]:
    """Run a module in a process of its own. Gives its output, and what went wrong if anything."""
    command, left = [sys.executable, "-m", module, *arguments], deadline - time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        try:
            utf8 = os.environ | {"PYTHONUTF8": "1"}
            done = subprocess.run(command, cwd=CHECKOUT, env=utf8, stdout=output, timeout=left)
            outcome = "failed" if done.returncode else ""
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        output.seek(0)
        return output.read(), outcome


if __name__ == "__main__":
    run_command(main)

"""Old GPUs, Apple's GPUs and Windows, each by injecting what sets it apart."""

import ast
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from bundles import close, load, scores_of
from devices import full_gpus
from torch.overrides import TorchFunctionMode

import pvit
from pvit import hardware
from pvit.networks import batches
from pvit.networks.group import NetworkGroup
from pvit.outputs import Outputs
from stages.common.catalog import Catalog
from stages.train import objective
from stages.train.batches import Batch
from stages.train.tokens import FrozenTokens

CHECKOUT = Path(__file__).parents[1]
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore advice"


@pytest.fixture
def broken_gpu(monkeypatch):
    """Makes CUDA seem present, with every kernel failing with the given text."""

    def install(text):
        real = torch.ones

        def ones(*shape, device=None, **options):
            if str(device).startswith("cuda"):
                raise RuntimeError(text)
            return real(*shape, device=device, **options)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        hardware._warn_once.cache_clear()

    return install


def test_auto_passes_over_a_gpu_that_is_too_old(broken_gpu, bundled, images, cli, tmp_path):
    broken_gpu(NO_KERNEL)
    command = ("detect", bundled.workspace.bundle, images / "noise" / "0.png")
    code, out, error = cli(tmp_path, *command)
    assert code == 0 and "unknown" in out
    assert error.count("Using the CPU") == 1 and "too old" in error
    assert pvit.load(bundled.workspace.bundle).hardware.device.type == "cpu"
    code, _, error = cli(tmp_path, *command, "--device", "cuda")
    assert (code, error.count("\n")) == (1, 1) and "too old" in error
    with pytest.raises(pvit.PvitError, match="install a build of torch"):
        pvit.load(bundled.workspace.bundle, "cuda")


def test_auto_does_not_hide_another_fault_of_the_gpu(broken_gpu):
    broken_gpu("CUDA error: invalid device ordinal")
    with pytest.raises(pvit.PvitError, match="invalid device ordinal"):
        hardware.Hardware.choose()


@pytest.mark.parametrize(("device", "most"), [("mps", 1), ("cpu", 2)])
def test_threads_take_turns_on_mps_until_the_outputs_are_on_the_cpu(
    bundled, images, monkeypatch, device, most
):
    bundle, paths = load(bundled), sorted((images / "noise").iterdir())[:2]
    expected, working, counts = scores_of(bundle.detect(paths)), set(), []
    forward, copy = NetworkGroup.forward, Outputs.to

    def begin(group, *arguments):
        working.add(threading.get_ident())
        return forward(group, *arguments)

    def end(outputs, target):
        if threading.get_ident() in working:
            deadline = time.monotonic() + (0.2 if most == 1 else 30)
            while max([*counts, len(working)]) < 2 and time.monotonic() < deadline:
                time.sleep(0.002)
            counts.append(len(working))
            working.remove(threading.get_ident())
        return copy(outputs, target)

    buffer = SimpleNamespace(device=torch.device(device))
    monkeypatch.setattr(NetworkGroup, "buffers", lambda _: iter([buffer]))
    monkeypatch.setattr(NetworkGroup, "forward", begin)
    monkeypatch.setattr(Outputs, "to", end)
    with ThreadPoolExecutor(2) as pool:
        assert scores_of(pool.map(bundle.detect, paths)) == close(expected)
    assert max(counts) == most


@full_gpus
def test_a_halved_batch_stays_halved_for_a_while(bundled, images, monkeypatch, fault):
    bundle, paths = load(bundled), sorted((images / "noise").iterdir())[:16]
    expected, sizes, real = scores_of(bundle.detect(paths)), [], NetworkGroup.forward

    def forward(group, pixels, logits):
        sizes.append(len(next(iter(pixels.values()))))
        if sizes[-1] > 5:
            raise fault()
        return real(group, pixels, logits)

    monkeypatch.setattr(NetworkGroup, "forward", forward)
    for _ in range(2):
        assert scores_of(bundle.detect(paths)) == close(expected)
    assert sizes == [16, 8] + [4] * 8
    later = time.monotonic() + batches.LIMIT_SECONDS
    monkeypatch.setattr(batches, "time", SimpleNamespace(monotonic=lambda: later))
    bundle.detect(paths)
    assert sizes[10] == 16


def test_another_error_is_not_taken_for_a_full_gpu(loaded, images, monkeypatch):
    monkeypatch.setattr(NetworkGroup, "forward", Mock(side_effect=RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        loaded.detect(images / "noise" / "0.png")


def test_a_copy_is_queued_on_cuda_alone():
    tensor, cuda, mps = Mock(is_cpu=True), torch.device("cuda:0"), torch.device("mps")
    hardware.send(tensor, cuda)
    tensor.pin_memory().to.assert_called_once_with(cuda, non_blocking=True)
    hardware.send(tensor, mps)
    tensor.to.assert_called_once_with(mps)


class NoWaiting(TorchFunctionMode):
    """With the `meta` device for a GPU, fails at a plain copy to it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not (function is torch.Tensor.to and args[0].is_cpu and result.is_meta)
        return result


def test_no_step_waits_for_a_copy(scored, monkeypatch):
    def queued(tensor, device):
        return torch.empty_like(tensor, device=device)

    for module in (objective, batches):
        monkeypatch.setattr(module, "send", queued)
    network = Catalog(scored).network("pvit").to("meta")
    monkeypatch.setattr(network, "autocast", torch.enable_grad)  # `meta` has no autocast.
    images, logits = torch.zeros(8, 32, 32, 3, dtype=torch.uint8, device="meta"), torch.zeros(8, 6)
    labels = torch.zeros(8, dtype=torch.long, device="meta")
    batch = Batch(images, labels, logits.to("meta"), torch.arange(8))
    loss = objective.Objective(network, scored.train, FrozenTokens(3))
    group = NetworkGroup({"pvit": network})
    with NoWaiting():
        assert all(loss(piece).is_meta for piece in loss.pieces(batch, torch.Generator(), 2))
        outputs = batches.run_batch(group, {network.spec.preprocessing: images}, logits)
    assert outputs["pvit"].prior_logits.is_meta


def test_no_module_needs_posix_to_load():
    folders = ("pipeline", "stages", "stores", "pvit", "tests", "benchmarks")
    for path in (path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", None), *(each.name for each in node.names)}
                assert not names & POSIX_MODULES, path


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(("system", "folder"), [("Windows_NT", "Scripts"), ("", "bin")])
def test_the_makefile_finds_each_systems_programs(tmp_path, system, folder):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(CHECKOUT / name, tmp_path)
    command = ["make", "--dry-run", "run", "test", "lint"]
    environment = os.environ | {"OS": system}
    plan = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert f"{(CHECKOUT / '.python-version').read_text().strip()} -m venv" in plan
    assert f".venv/{folder}/dvc" in plan and f".venv/{folder}/pytest" in plan
    assert plan.count(f".venv/{folder}/") == plan.count('".venv/')

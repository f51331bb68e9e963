"""Kills, damage, a full disk and two commands at once: nothing is lost, and no figure is wrong."""

import errno
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
from conftest import BIN, environment, run_stages, shell

from pvit.errors import PvitError
from stages import pack, priors, score, train
from stages.catalog import Catalog


def snapshot(config):
    folders = (config.workspace.artifacts, config.workspace.results)
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(config.workspace.root): path.read_bytes() for path in files}


def start(config, *command, **extra):
    return subprocess.Popen(
        [BIN / command[0], *command[1:]],
        cwd=config.workspace.root,
        env=environment(**extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for(process, condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def swap(path):
    other = path.with_name("calibration.zarr")
    shutil.rmtree(path)
    shutil.copytree(other, path)


DAMAGE = {
    "flipped bit": ("priors/tiny/train.zarr/logits/c/2/0", flip, "precompute-priors"),
    "missing chunk": ("priors/tiny/test.zarr/features/c/1/0", os.unlink, "precompute-priors"),
    "missing labels": ("priors/tiny/val.zarr/labels/c/0", os.unlink, "precompute-priors"),
    "array metadata": ("priors/tiny/val.zarr/logits/zarr.json", os.unlink, "precompute-priors"),
    "manifest": ("priors/tiny/val.zarr/zarr.json", flip, "precompute-priors"),
    "swapped store": ("priors/tiny/val.zarr", swap, "precompute-priors"),
    "swapped chunk": (
        "networks/pvit/train.zarr/logits/c/0/0",
        lambda path: shutil.copy(path.parent.parent / "1/0", path),
        "predict",
    ),
    "truncated shard": ("shards/test/test-00001.tar", lambda path: os.truncate(path, 2048), "pack"),
    "missing weights": ("weights/pvit/manifest.json", os.unlink, "train"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_its_command_repairs_it(workspace, cli, kind):
    name, harm, command = DAMAGE[kind]
    before, root = snapshot(workspace), workspace.workspace.root
    harm(workspace.workspace.artifacts / name)
    code, out, error = cli(root, "score")
    assert (code, out) == (1, "")
    assert "/".join(name.split("/")[:2]) in error and f"Run `pipeline {command}`" in error
    assert cli(root, command)[0] == 0
    assert cli(root, "score")[0] == 0
    assert snapshot(workspace) == before


def test_a_flipped_bit_in_a_shard_stops_inference(workspace):
    index = Catalog(workspace).split("test").shards[0].index()
    with index.path.open("r+b") as stream:
        stream.seek(index.offsets[3] + 40)
        stream.write(b"\xff\x00")
    shutil.rmtree(Catalog(workspace).store_folder("tiny", "test"))
    with pytest.raises(PvitError, match=r"test-00000\.tar is damaged.*pipeline pack"):
        priors.run(workspace)


def test_damaged_scores_are_computed_again(workspace):
    before = snapshot(workspace)
    flip(workspace.workspace.scores / "scores.safetensors")
    score.run(workspace)
    assert snapshot(workspace) == before


@contextmanager
def no_room(limit):
    """Real writes fail past `limit` bytes a file, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WRITERS = [
    ("pack", "seed=1"),
    ("precompute-priors", "image_size=48"),
    ("train", "train.alpha=1"),
    ("score", "score.bootstrap=7"),
    ("report", "seed=0"),
    ("bundle", "seed=0"),
]


@pytest.mark.parametrize(("command", "change"), WRITERS)
def test_a_full_disk_leaves_earlier_results_whole(workspace, cli, command, change):
    before = snapshot(workspace)
    with no_room(8192):
        code, _, error = cli(workspace.workspace.root, command, "--set", change)
    assert code == 1 and re.search(f"{os.strerror(errno.EFBIG)}|disk", error.splitlines()[-1])
    assert snapshot(workspace) == before


ON_A_FULL_DISK = """
mount -t tmpfs -o size=32m none disk && cp -a workspace disk/ && cd disk/workspace || exit 9
cat /dev/zero > ../filler
pipeline "$@"
status=$?
cp -a . ../../afterwards
exit $status
"""


@pytest.mark.slow
@pytest.mark.parametrize(("command", "change"), WRITERS)
def test_a_file_system_with_no_block_left(workspace, tmp_path, command, change):
    """Needs Linux's user namespaces, in which anyone may mount a small file system."""
    (tmp_path / "disk").mkdir()
    script = ["sh", "-c", ON_A_FULL_DISK, "sh", command, "--set", change]
    done = shell("unshare", "--map-root-user", "--mount", *script, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.match("Error: .*(No space left|disk is full)", done.stderr.splitlines()[-1])
    assert snapshot(workspace.at(tmp_path / "afterwards")) == snapshot(workspace)


@pytest.mark.parametrize(("command", "change"), WRITERS)
def test_a_read_only_workspace_is_named(workspace, command, change):
    before, root = snapshot(workspace), workspace.workspace.root
    # Root may write anywhere, unless it gives that power up.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    shell("chmod", "-R", "a-w", root, cwd=root)
    try:
        done = shell(*plain, "pipeline", command, "--set", change, cwd=root, check=False)
    finally:
        shell("chmod", "-R", "u+w", root, cwd=root)
    assert done.returncode == 1 and done.stderr.startswith("Error: Permission denied: ")
    assert done.stderr.count("\n") == 1 and snapshot(workspace) == before


def test_an_unreachable_hub_is_named(workspace, tmp_path):
    before = snapshot(workspace)
    change = ["--set", "priors.tiny={model: timm/resnet18.a1_in1k, weights: null}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = shell(
        "pipeline",
        "precompute-priors",
        *change,
        cwd=workspace.workspace.root,
        check=False,
        **offline,
    )
    assert done.returncode == 1 and "cannot be downloaded" in done.stderr
    assert "Traceback" not in done.stderr and snapshot(workspace) == before


def test_a_second_command_waits(workspace):
    with workspace.workspace.locked():
        second = start(workspace, "pipeline", "score")
        assert "waiting" in second.stdout.readline() and second.poll() is None
    assert "AUROC" in second.communicate()[0] and second.returncode == 0


def parts(config):
    return list(config.workspace.parts.glob("*/*/[0-9a-f]*"))


def test_ctrl_c_and_sigkill_lose_no_finished_work(new_workspace, scored, tmp_path):
    config = new_workspace(tmp_path)
    pack.run(config)
    process = start(config, "pipeline", "precompute-priors")
    wait_for(process, lambda: len(parts(config)) >= 3)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[0] and process.returncode == 130
    finished = {path: path.stat().st_mtime_ns for path in parts(config)}
    process = start(config, "pipeline", "precompute-priors")
    wait_for(process, lambda: len(parts(config)) >= len(finished) + 3)
    process.kill()
    process.communicate()
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    priors.run(config)
    process = start(config, "pipeline", "train")
    wait_for(process, (config.workspace.checkpoints / "pvit").exists)
    process.kill()
    process.communicate()
    run_stages(config)
    assert snapshot(config) == snapshot(scored)


@pytest.mark.slow
def test_thirty_kills_at_random_moments(new_workspace, tmp_path):
    """Each `dvc repro` is killed a random time after it starts to write, until one gets through."""
    settings = ["train.epochs=3", "score.detectors=[pge-ed,vim,knn]"]
    calm = new_workspace(tmp_path / "calm", *settings)
    shell("dvc", "repro", cwd=calm.workspace.root)
    chance, kills = random.Random(0), 0
    while kills < 30:
        config = new_workspace(tmp_path / str(kills), *settings)
        root = config.workspace.root

        def state(root=root):
            return [entry for top in (".work", "artifacts") for entry in os.walk(root / top)]

        while True:
            before, process = state(), start(config, "dvc", "repro")
            while process.poll() is None and state() == before:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 1.5))
            if kills >= 30 or process.poll() is not None:
                output = process.communicate()[0]
                assert process.returncode == 0, output
                break
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            kills += 1
            # DVC rewrites this file in place, and refuses to start if a kill leaves it empty.
            if (lock := root / ".dvc/tmp/rwlock").exists() and not lock.stat().st_size:
                lock.unlink()
        assert snapshot(config) == snapshot(calm)


def test_two_ranks_lose_nothing_when_one_is_killed(new_workspace, scored, tmp_path):
    config = new_workspace(tmp_path, "runtime.processes=2")
    pack.run(config)
    process = start(config, "pipeline", "precompute-priors")
    wait_for(process, lambda: len(parts(config)) >= 3)
    psutil.Process(process.pid).children()[-1].kill()
    process.communicate()
    assert process.returncode != 0
    # `val` has one shard and `test` three, so the ranks get uneven shares.
    said = shell("pipeline", "precompute-priors", cwd=tmp_path).stderr
    assert said.count("stored") == 6
    for split in config.splits:
        ours, theirs = (Catalog(each).store("tiny", split) for each in (config, scored))
        assert ours.column("paths").tolist() == theirs.column("paths").tolist()
        assert ours.column("logits") == pytest.approx(theirs.column("logits"), abs=0.05)
        assert ours.column("features") == pytest.approx(theirs.column("features"), abs=1e-4)
    shell("pipeline", "train", cwd=tmp_path)
    curves = [Catalog(each).manifest("pvit").curves["train"] for each in (config, scored)]
    assert len(curves[0]) == len(curves[1])
    assert score.run(config).accuracy == pytest.approx(score.run(scored).accuracy, abs=4)


def test_two_machines_store_and_train_as_one_process_does(new_workspace, tmp_path):
    """Two torchrun launchers on this host stand for the machines. Ranks draw their own dropout."""
    settings = ["train.prior_dropout=0", "train.viper_weight=0", "train.learning_rate=0.0001"]
    config = new_workspace(tmp_path / "two", *settings)
    pack.run(config)
    for command in ("precompute-priors", "train"):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = "torchrun --nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --no-python"
        words = f"{launcher} --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1".split()
        machines = [start(config, *words, "pipeline", command, OMP_NUM_THREADS="1") for _ in "ab"]
        try:
            said = [machine.communicate(timeout=600)[0] for machine in machines]
        finally:
            for machine in machines:
                machine.terminate()
        assert [machine.returncode for machine in machines] == [0, 0], said
        assert sorted(output.count("stored") for output in said) == [0, 6]

    alone = new_workspace(tmp_path / "one", *settings)
    run_stages(alone, "priors")
    ours, theirs = (Catalog(each).store("tiny", "train") for each in (config, alone))
    assert ours.column("features") == pytest.approx(theirs.column("features"), abs=1e-4)

    shutil.rmtree(alone.workspace.priors)
    shutil.copytree(config.workspace.priors, alone.workspace.priors)
    train.run(alone)
    ours, theirs, before = (
        Catalog(each).store(name, "test").column("features")
        for each, name in ((config, "pvit"), (alone, "pvit"), (alone, "tiny"))
    )
    assert abs(ours - theirs).max() < 0.001 * abs(before - theirs).max()

"""What the tests that start and kill commands share."""

import os
import signal
import subprocess
import time

from conftest import BIN, environment


def _heed_ctrl_c():
    """A shell's background job ignores Ctrl-C, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(config, *command, **extra):
    return subprocess.Popen(
        [BIN / command[0], *command[1:]],
        cwd=config.workspace.root,
        env=environment(**extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=_heed_ctrl_c if os.name == "posix" else None,
    )


def wait_for(process, condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def parts(config):
    return list(config.workspace.parts.glob("*/*/[0-9a-f]*"))

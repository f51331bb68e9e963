"""What every stage command does first: read the settings, start torchrun, take the lock."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Option

from pvit.errors import PvitError
from pvit.files import remove

if TYPE_CHECKING:
    from stages.config import Config

Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting of params.yaml.")
]


@contextmanager
def workspace_settings(
    overrides: Sequence[str] | None, parallel: bool = False, update_deps: bool = False
) -> Iterator["Config"]:
    """The settings of the workspace in the current folder, which is locked until the block ends.

    A `parallel` command starts again under torchrun where `runtime.processes` asks for that.
    `update_deps` first writes the paths of the user's own files into dvc.yaml.
    """
    from stages import params

    config = params.load(Path(), overrides or ())
    if parallel and config.runtime.processes > 1 and "RANK" not in os.environ:
        _start_ranks(config.runtime.processes)
    first = os.environ.get("RANK", "0") == "0" or not parallel
    with config.workspace.locked() if first else nullcontext():
        for leftover in config.workspace.work.glob(".*.partial") if first else ():
            remove(leftover)
        if update_deps and first:
            from pipeline.dvc_file import refresh

            refresh(config)
        yield config


def _start_ranks(count: int) -> NoReturn:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    try:
        torchrun(["--standalone", f"--nproc-per-node={count}", "--no-python", *sys.argv])
    except ChildFailedError as error:
        raise PvitError(f"Rank {error.get_first_failure()[0]} failed; see above.") from None
    except SignalException:
        raise KeyboardInterrupt from None
    sys.exit()

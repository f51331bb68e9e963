"""Bring a workspace's params.yaml and dvc.yaml up to this release."""

import logging
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from pipeline import dvc_file
from pipeline.dvc_file import DVC_FILE
from pipeline.params_edit import completed
from pvit.errors import PvitError
from pvit.files import replacing, write_text
from stages import params
from stages.params import PARAMS_FILE

log = logging.getLogger(__name__)


def run(root: Path, overrides: Sequence[str] = ()) -> None:
    """Nothing is written until both texts are ready, and each file is replaced in one step.

    params.yaml goes first, since the earlier dvc.yaml works with it if the command is killed.
    """
    config = params.load(root, overrides)
    params_path, dvc_path = root / PARAMS_FILE, root / DVC_FILE
    try:
        old_params = params_path.read_bytes().decode()
    except UnicodeDecodeError:
        raise PvitError(f"Save {PARAMS_FILE} as UTF-8, which DVC needs.") from None
    new_params = completed(old_params, config, params.parse_overrides(overrides))
    old_dvc, new_dvc = dvc_path.read_bytes() if dvc_path.exists() else b"", dvc_file.render(config)
    if new_params == old_params:
        log.info("%s is current.", PARAMS_FILE)
    else:
        write_text(params_path.resolve(), new_params, config.workspace.work)
        log.info("Updated %s.", PARAMS_FILE)
    if old_dvc.replace(b"\r\n", b"\n") == new_dvc.encode():
        log.info("%s is current.", DVC_FILE)
        return
    if old_dvc:
        copy = _keep_copy(dvc_path, old_dvc)
        log.info("Kept the earlier %s as %s. Copy any edits of yours from it.", DVC_FILE, copy.name)
    write_text(dvc_path, new_dvc, config.workspace.work)
    log.info("Wrote %s. Run `dvc repro --force`.", DVC_FILE)


def _keep_copy(path: Path, content: bytes) -> Path:
    """Never in the place of an earlier copy that holds something else."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    copy = next(name for name in names if not name.exists() or name.read_bytes() == content)
    with replacing(copy) as new:
        new.write_bytes(content)
    return copy

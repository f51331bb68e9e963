"""Write dvc.yaml, and keep in it the deps that DVC cannot derive from params.yaml.

Those are a prior's own files, the images that a list names, and linked folders.
"""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader

from pvit.errors import PvitError
from pvit.files import write_text
from stages.catalog import prior_files
from stages.config import Config
from stages.pack import locate
from stores.sources import open_source
from stores.sources.base import as_text

log = logging.getLogger(__name__)

DVC_FILE = "dvc.yaml"
MARK = "# found by pipeline"
MARKED_LINE = re.compile(f"^.*{MARK}\n", re.MULTILINE)


def render(config: Config) -> str:
    own = [path for name in config.priors for path in prior_files(config, name).values()]
    ood = [f"ood-{name}" for name in config.data.ood]
    return _fill(
        id_images=_deps(config, _images(config, config.data.id)),
        ood_images=_deps(config, _images(config, ood)),
        prior_files=_deps(config, own),
    )


def refresh(config: Config) -> None:
    """Bring the marked deps up to date. A file that the user has edited is theirs to keep."""
    file = config.workspace.root / DVC_FILE
    # After `dvc pull` the images may be absent, and their deps must stay.
    present = all(config.path(source).exists() for source in config.sources.values())
    if config.provisional or not (present and file.is_file()):
        return
    try:
        text, wanted = file.read_text(encoding="utf-8", errors="replace"), render(config)
    except PvitError:  # `pack` names a source that cannot be read, and no other stage needs it.
        return
    if text != wanted and MARKED_LINE.sub("", text) == _fill():
        write_text(file, wanted, config.workspace.work)
        log.info("Updated the files that %s watches.", DVC_FILE)


def _fill(**deps: list[str]) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline"), trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template(f"{DVC_FILE}.jinja").render(deps)


def _images(config: Config, sources: Iterable[str]) -> list[Path]:
    places = (locate(config, name) for name in sources)
    watched = (path for at in places if at.path.exists() for path in open_source(at).watched())
    # A dep that holds the workspace would hold its own outputs.
    return [path for path in watched if not config.workspace.root.is_relative_to(path)]


def _deps(config: Config, paths: Iterable[Path]) -> list[str]:
    """Paths as YAML strings in which DVC interpolates nothing."""
    root = config.workspace.root
    shown = (path.relative_to(root) if path.is_relative_to(root) else path for path in paths)
    texts = sorted({path.as_posix().replace("${", "\\${") for path in shown})
    if unfit := [text for text in texts if text != as_text(text)]:
        log.warning("DVC cannot watch %s, whose name is not UTF-8.", as_text(unfit[0]))
    return [f"{json.dumps(t, ensure_ascii=False)}  {MARK}" for t in texts if t not in unfit]

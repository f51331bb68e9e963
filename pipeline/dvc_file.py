"""Write dvc.yaml, and keep in it the deps that DVC cannot derive from params.yaml.

Those are a prior's own files, the files of the user's detectors, the images that a list names,
linked folders, the paths of a source that has several, and the examples that teach the bundle.
"""

import json
import logging
import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from jinja2 import Environment, PackageLoader

from pvit.errors import PvitError
from pvit.files import write_text
from pvit.names import as_text
from stages.common.catalog import prior_files
from stages.config import Config
from stages.pack import locate
from stores.sources import open_source

log = logging.getLogger(__name__)

DVC_FILE = "dvc.yaml"
MARK = "# found by pipeline"
MARKED_LINE = re.compile(f"^.*{MARK}\n", re.MULTILINE)


def render(config: Config) -> str:
    own = [path for name in config.priors for path in prior_files(config, name).values()]
    ood = [f"ood-{name}" for name in config.data.ood]
    known = [Path(path) for name in config.data.id for path in config.source_paths[name]]
    # DVC cannot put a list from params.yaml among the deps, so its paths are written out.
    has_list = any(isinstance(paths, list) for paths in config.data.id.values())
    sources = [] if has_list else [f"${{item}}  {MARK}"]
    images = [*(known if has_list else []), *_images(config, config.data.id)]
    detectors = [*config.listed_detectors, *config.bundled_detectors]
    return _fill(
        id_images=sources + _deps(config, images),
        ood_images=_deps(config, _images(config, ood)),
        prior_files=_deps(config, own),
        detector_files=_deps(config, (Path(name.file) for name in detectors if name.file)),
        taught=_deps(config, map(Path, _taught(config))),
    )


def refresh(config: Config) -> None:
    """Bring the marked deps up to date. A file that the user has edited is not changed."""
    file = config.workspace.root / DVC_FILE
    # After `dvc pull` the images may be absent, and their deps must stay.
    paths = map(config.path, chain(*config.source_paths.values(), _taught(config)))
    datasets = {config.workspace.dataset(name) for name in config.data.fetch}
    present = all(path.exists() or path in datasets for path in paths)
    if config.has_overrides or not (present and file.is_file()):
        return
    try:
        text, wanted = file.read_text(encoding="utf-8", errors="replace"), render(config)
    except PvitError:  # `pack` names a source that cannot be read, and no other stage needs it.
        return
    if text != wanted and MARKED_LINE.sub("", text) == _fill():
        write_text(file, wanted, config.workspace.work)
        log.info("Updated the files that %s watches.", DVC_FILE)
    elif missing := [dep for dep in _marked(wanted) if dep not in text]:
        log.warning(
            f"{DVC_FILE} does not watch {missing[0]}. It was edited or is from an older release: "
            "add that dep, or run `pipeline upgrade`."
        )


def _taught(config: Config) -> list[str]:
    return [*config.bundle.unknown, *config.bundle.known, *config.bundle.labels]


def _marked(text: str) -> list[str]:
    lines = MARKED_LINE.findall(text)
    return [line.strip().removeprefix("- ").removesuffix(MARK).strip('" ') for line in lines]


def _fill(**deps: list[str]) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline"), trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template(f"{DVC_FILE}.jinja").render(deps)


def _images(config: Config, sources: Iterable[str]) -> list[Path]:
    places = (at for name in sources for at in locate(config, name))
    watched = (path for at in places if at.path.exists() for path in open_source(at).watched())
    # A dep that holds the workspace would hold its own outputs.
    root = config.workspace.root
    return [path for path in watched if not root.is_relative_to(os.path.normpath(root / path))]


def _deps(config: Config, paths: Iterable[Path]) -> list[str]:
    """Paths as YAML strings in which DVC interpolates nothing."""
    root = config.workspace.root
    shown = (path.relative_to(root) if path.is_relative_to(root) else path for path in paths)
    texts = sorted({path.as_posix().replace("${", "\\${") for path in shown})
    if unfit := [text for text in texts if text != as_text(text)]:
        log.warning("DVC cannot watch %s, whose name is not UTF-8.", as_text(unfit[0]))
    return [f"{json.dumps(t, ensure_ascii=False)}  {MARK}" for t in texts if t not in unfit]

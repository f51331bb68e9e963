"""Write a new workspace: params.yaml, dvc.yaml and DVC's own settings."""

import json
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader

from pvit.errors import PvitError
from stages import params
from stages.catalog import prior_files
from stages.config import Config
from stores.sources import watched_paths

IGNORED_BY_DVC = "__pycache__/\n.DS_Store\nThumbs.db\n/.work/\n/.venv/\n"
IGNORED_BY_GIT = "/.work/\n/artifacts/\n/datasets/\n/results/report.html\n"


def _deps(config: Config, paths: Iterable[Path]) -> list[str]:
    """Paths as YAML strings in which DVC interpolates nothing."""
    root = config.workspace.root
    shown = (path.relative_to(root) if path.is_relative_to(root) else path for path in paths)
    texts = sorted({path.as_posix().replace("${", "\\${") for path in shown})
    return [json.dumps(text, ensure_ascii=False) for text in texts]


def _listed_images(config: Config, sources: Iterable[str]) -> list[str]:
    """DVC sees a list's own file change, but must be told where its images lie."""
    root = config.path(config.data.root) if config.data.root else None
    lists = [path for source in sources if (path := config.path(source)).is_file()]
    watched = (folder for path in lists for folder in watched_paths(path, root))
    # A dep that holds the workspace would hold its own outputs.
    return _deps(
        config, (path for path in watched if not config.workspace.root.is_relative_to(path))
    )


def workspace_files(config: Config, comment: str, in_git: bool) -> dict[str, str]:
    environment = Environment(
        loader=PackageLoader("pipeline"), trim_blocks=True, keep_trailing_newline=True
    )
    own = [path for name in config.priors for path in prior_files(config, name).values()]
    pipeline = environment.get_template("dvc.yaml.jinja").render(
        id_images=_listed_images(config, config.data.id.values()),
        ood_images=_listed_images(config, config.data.ood.values()),
        prior_files=_deps(config, own),
    )
    scm = "" if in_git else "    no_scm = true\n"
    return {
        params.PARAMS_FILE: f"{comment}\n\n{params.render(config)}".lstrip(),
        "dvc.yaml": pipeline,
        ".dvc/config": f"[core]\n    analytics = false\n    check_update = false\n{scm}",
        ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
        ".dvcignore": IGNORED_BY_DVC,
        ".gitignore": IGNORED_BY_GIT,
    }


def create(config: Config, comment: str) -> None:
    """Never overwrites: an existing params.yaml or dvc.yaml is an error, and the rest is kept."""
    root = config.workspace.root
    for name in (params.PARAMS_FILE, "dvc.yaml", "artifacts", "results"):
        if (root / name).exists():
            raise PvitError(f"{root / name} exists already. Choose a new folder for the workspace.")
    for source in config.sources.values():
        if root.is_relative_to(config.path(source).resolve()):
            raise PvitError(f"The workspace must lie outside the image folder {source}.")
    in_git = any((folder / ".git").exists() for folder in (root, *root.parents))
    for name, text in workspace_files(config, comment, in_git).items():
        if not (path := root / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

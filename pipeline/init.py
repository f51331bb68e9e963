"""Write a new workspace: params.yaml, dvc.yaml and DVC's own settings."""

from itertools import chain

from pipeline import dvc_file
from pvit.errors import PvitError
from stages import params
from stages.config import Config

IGNORED_BY_DVC = "__pycache__/\n.DS_Store\nThumbs.db\n/.work/\n/.venv/\n"
IGNORED_BY_GIT = "/.work/\n/artifacts/\n/datasets/\n/results/report.html\n"


def workspace_files(config: Config, comment: str, in_git: bool) -> dict[str, str]:
    scm = "" if in_git else "    no_scm = true\n"
    return {
        params.PARAMS_FILE: f"{comment}\n\n{params.render(config)}".lstrip(),
        dvc_file.DVC_FILE: dvc_file.render(config),
        ".dvc/config": f"[core]\n    analytics = false\n    check_update = false\n{scm}",
        ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
        ".dvcignore": IGNORED_BY_DVC,
        ".gitignore": IGNORED_BY_GIT,
    }


def create(config: Config, comment: str) -> None:
    """Never overwrites: an existing params.yaml or dvc.yaml is an error, and the rest is kept."""
    root = config.workspace.root
    for name in (params.PARAMS_FILE, dvc_file.DVC_FILE, "artifacts", "results"):
        if (root / name).exists():
            raise PvitError(f"{root / name} exists already. Choose a new folder for the workspace.")
    for source in chain.from_iterable(config.source_paths.values()):
        if root.is_relative_to(config.path(source).resolve()):
            raise PvitError(f"The workspace must lie outside the image folder {source}.")
    in_git = any((folder / ".git").exists() for folder in (root, *root.parents))
    for name, text in workspace_files(config, comment, in_git).items():
        if not (path := root / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

"""Find the stores that need work, and remove those that the settings no longer list."""

from collections.abc import Sequence
from pathlib import Path

from pvit.files import remove, write_text
from stages.common.catalog import Catalog

# DVC warns of an empty folder at every stage that names it.
NOTE_FILE = "nothing-trained.txt"
NOTE = "These settings train no network.\n"


def stale_stores(catalog: Catalog, names: Sequence[str]) -> dict[str, list[str]]:
    """For each split that has any, the networks whose store is missing, stale or damaged."""
    stale = {
        split: [name for name in names if not catalog.has_store(name, split)]
        for split in catalog.config.splits
    }
    return {split: lacking for split, lacking in stale.items() if lacking}


def remove_unlisted(catalog: Catalog, root: Path, names: Sequence[str]) -> None:
    """Below `root`, keep only the named networks' folders, and in them only the listed splits."""
    root.mkdir(parents=True, exist_ok=True)
    if not catalog.config.has_overrides:
        for folder in list(root.iterdir()):
            if folder.is_dir() and folder.name not in names:
                remove(folder)
        for store in list(root.glob("*/*.zarr")):
            if store.stem not in catalog.config.splits:
                remove(store)
    if any(path.is_dir() for path in root.iterdir()):
        remove(root / NOTE_FILE)
    else:
        write_text(root / NOTE_FILE, NOTE, catalog.workspace.work)

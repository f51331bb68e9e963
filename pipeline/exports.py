"""At `init`, take a folder of `train/`, `valid/` and `test/` as the splits that it holds."""

import logging
import shlex
from pathlib import Path

from pvit.errors import PvitError
from stores.sources import Location, open_source

log = logging.getLogger(__name__)


def expand_exports(known: dict[str, list[str]]) -> dict[str, list[str]]:
    """The typed `train` and `test` paths, with each export replaced by its folders."""
    paths: dict[str, list[str]] = {"train": [], "test": known.get("test", [])}
    for text in known.get("train", []):
        if (splits := _splits(text)) is None:
            paths["train"].append(text)
            continue
        log.info(f"{text} holds splits, and is read as {_options(splits)}.")
        others = [each for each in paths["test"] if Path(each) != Path(text)]
        paths = {"train": paths["train"] + splits["train"], "test": others + splits["test"]}
    return {name: texts for name, texts in paths.items() if texts}


def _splits(text: str) -> dict[str, list[str]] | None:
    path = Path(text).expanduser()
    if not (text and path.exists()):
        return None
    source = open_source(Location(path, text))
    if (paths := source.split_paths()) is None:
        return None
    if not path.is_dir():
        raise PvitError(f"{text} holds splits, not classes. Unpack it, and give {_options(paths)}.")
    used = {Path(each).name for each in paths["train"] + paths["test"]}
    if others := sorted(set(source.top_folders()) - used):
        raise PvitError(
            f"{text} holds splits, and also the folder {others[0]!r}. "
            f"Name those to read, as in {_options(paths)}."
        )
    return paths


def _options(paths: dict[str, list[str]]) -> str:
    return " ".join(f"--{name} {shlex.quote(text)}" for name in paths for text in paths[name])

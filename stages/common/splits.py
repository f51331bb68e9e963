"""Open the packed splits, and check that the current settings made them."""

from collections.abc import Iterable
from typing import Any

from pvit.errors import PvitError
from pvit.fitting.splits import Splitter
from pvit.manifest import StaleError
from stages.common import class_names
from stages.config import Config
from stores.shards import REMEDY, SourceManifest, Split
from stores.sources.csv_list import CsvList
from stores.sources.openood_list import OpenOodList


def open_splits(config: Config, names: Iterable[str] | None = None) -> dict[str, Split]:
    """The named splits, by default all. The source images are not needed."""
    wanted = list(config.splits if names is None else names)
    check_names("split", wanted, config.splits)
    sources = dict.fromkeys(config.splits[name] for name in wanted)
    manifests = {source: source_manifest(config, source) for source in sources}
    if "train" in manifests and "test" in manifests:
        class_names.check_test_classes(manifests["train"].classes, manifests["test"].classes)
    opened = {}
    for name in wanted:
        source = config.splits[name]
        opened[name] = manifests[source].split(config.workspace.shards(source), name)
        for shard in opened[name].shards:
            shard.check_size()
    return opened


def check_names(kind: str, names: list[str], known: dict[str, str]) -> None:
    for name in names:
        if name not in known:
            raise PvitError(f"There is no {kind} {name!r}. The settings give: {', '.join(known)}.")


def source_manifest(config: Config, name: str) -> SourceManifest:
    folder = config.workspace.shards(name)
    manifest = SourceManifest.read(folder, REMEDY)
    if manifest.settings != pack_settings(config, name) or name not in manifest.splits:
        raise StaleError(folder, "is stale: it was packed with other settings", REMEDY)
    return manifest


def pack_settings(config: Config, source: str) -> dict[str, Any]:
    """The settings that the shards of this source depend on."""
    paths = config.source_paths.get(source, [""])
    path = paths[0] if len(paths) == 1 else paths
    chosen: dict[str, Any] = {"path": path, "shard_size": config.data.shard_size}
    if config.data.class_depth != 1 and source in config.data.id:
        chosen["class_depth"] = config.data.class_depth
    if any(each.lower().endswith(CsvList.SUFFIXES + OpenOodList.SUFFIXES) for each in paths):
        chosen["root"] = config.data.root
    if source == "train":
        chosen |= {"seed": config.seed, "shares": splitter(config).shares}
        chosen |= {"find_copies": True} if config.data.find_copies else {}
    return chosen


def splitter(config: Config) -> Splitter:
    data = config.data
    shares = {"calibration": data.calibration_share, "val": data.val_share}
    shares |= {} if "test" in data.id else {"test": data.test_share}
    return Splitter(shares, config.bundle.false_alarm_rate, config.seed)

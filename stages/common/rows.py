"""A workspace's splits and stores, as the plain rows that `pvit.fitting` takes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from safetensors import safe_open

from pvit.fitting.rows import NetworkRows, Rows, SplitRows, Training
from pvit.networks.spec import WEIGHTS_FILE
from pvit.prefetch import Rereadable
from pvit.progress import progress
from stages.common.catalog import Catalog
from stages.common.groups import counted_rows

if TYPE_CHECKING:
    from pvit.fitting.fitter import Fitter
    from pvit.outputs import Outputs


def open_fitter(catalog: Catalog, splits: Sequence[str] = ("train", "val")) -> "Fitter":
    """A fitter over every network's stores, with the labels of these splits."""
    from pvit.fitting.fitter import Fitter
    from pvit.hardware import Hardware

    config = catalog.config
    device = Hardware.choose(config.runtime.device).scoring_device
    rows = open_rows(catalog, splits, catalog.networks)
    return Fitter(rows, device, config.score.bank_size, config.code_root)


def open_rows(catalog: Catalog, splits: Sequence[str], networks: Sequence[str] = ()) -> Rows:
    """Without networks it needs no torch. Without training images it has no splits."""
    config = catalog.config
    return Rows(
        classes=catalog.split("train").classes if config.has_train else [],
        splits={name: _split_rows(catalog, name) for name in splits if config.has_train},
        networks={name: _network_rows(catalog, name) for name in networks},
        guide=config.guide,
        separate_test="test" in config.data.id,
        image_name=lambda split, row: catalog.store(config.guide, split).column("paths")[row],
    )


def _split_rows(catalog: Catalog, name: str) -> SplitRows:
    split, classes = catalog.split(name), catalog.split("train").classes
    return SplitRows(split.labels(classes), counted_rows(catalog.config, split))


def _network_rows(catalog: Catalog, name: str) -> NetworkRows:
    from pvit.outputs import Head

    config, manifest, folder = catalog.config, catalog.manifest(name), catalog.network_folder(name)
    manifest.verify(folder, catalog.remedy(name))
    with safe_open(folder / WEIGHTS_FILE, "pt") as weights:
        head = Head(weights.get_tensor("weight"), weights.get_tensor("bias"))
    trained: Training = "scratch" if config.train.trunk == "scratch" else "fine-tuned"
    return NetworkRows(
        manifest.spec,
        head,
        {split: Rereadable(partial(_read_store, catalog, name, split)) for split in config.splits},
        "frozen" if name in config.priors else trained,
        manifest.own_head,
        manifest.specialised,
    )


def _read_store(catalog: Catalog, network: str, split: str) -> Iterator["Outputs"]:
    store = catalog.store(network, split)
    with progress(f"score {network}: {split}", total=store.manifest.rows) as bar:
        for batch in store:
            yield batch
            bar.update(len(batch))

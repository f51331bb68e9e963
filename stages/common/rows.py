"""A workspace's splits and stores, as the plain rows that `pvit.fitting` takes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from safetensors import safe_open

from pvit.fitting.rows import NetworkRows, Rows, SplitRows, Training
from pvit.fitting.threshold import POOLED_SPLITS
from pvit.networks.spec import WEIGHTS_FILE
from pvit.prefetch import Rereadable
from pvit.progress import progress
from stages.common.catalog import Catalog
from stages.common.groups import copies_in, counted_rows
from stores.rehearsals import FAR

if TYPE_CHECKING:
    from pvit.fitting.fitter import Fitter
    from pvit.outputs import Outputs


def open_fitter(catalog: Catalog, splits: Sequence[str] = POOLED_SPLITS) -> "Fitter":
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
        guide=catalog.guide,
        separate_test="test" in config.data.id,
        calibration_is_cut=config.data.calibration_share is None,
        image_name=lambda split, row: catalog.store(catalog.guide, split).column("paths")[row],
    )


def _split_rows(catalog: Catalog, name: str) -> SplitRows:
    split, classes = catalog.split(name), catalog.split("train").classes
    config = catalog.config
    return SplitRows(split.labels(classes), counted_rows(config, split), copies_in(config, name))


def _network_rows(catalog: Catalog, name: str) -> NetworkRows:
    import torch

    from pvit.fitting.rehearsal import from_arrays
    from pvit.outputs import Head

    config, manifest, folder = catalog.config, catalog.manifest(name), catalog.network_folder(name)
    manifest.verify(folder, catalog.remedy(name))
    with safe_open(folder / WEIGHTS_FILE, "pt") as weights:
        head = Head(weights.get_tensor("weight"), weights.get_tensor("bias"))
    trained: Training = "scratch" if config.train.trunk == "scratch" else "fine-tuned"
    saved = catalog.rehearsal(name)
    return NetworkRows(
        manifest.spec,
        head,
        {split: Rereadable(partial(_read_store, catalog, name, split)) for split in config.splits},
        "frozen" if name in config.priors else trained,
        manifest.own_head,
        manifest.specialised,
        torch.from_numpy(saved[FAR]) if FAR in saved else None,
        None if name in config.priors else from_arrays(saved),
        None if name in config.priors else _trunk(catalog, name),
    )


def _trunk(catalog: Catalog, name: str) -> str | None:
    """None too where DINOv2-S stood in for the prior."""
    own, trunk = catalog.manifest(name).spec.architecture, catalog.trunk
    return trunk if trunk and catalog.manifest(trunk).spec.architecture == own else None


def _read_store(catalog: Catalog, network: str, split: str) -> Iterator["Outputs"]:
    store = catalog.store(network, split)
    with progress(f"score {network}: {split}", total=store.manifest.rows) as bar:
        for batch in store:
            yield batch
            bar.update(len(batch))

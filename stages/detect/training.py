"""Find the training images that the review page compares with."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch

from pvit.bundle.detecting import Bundle
from pvit.bundle.explaining import Training
from pvit.errors import PvitError
from pvit.prefetch import Rereadable
from stages import params
from stages.common.catalog import Catalog

log = logging.getLogger(__name__)


def find_training(
    bundle: Bundle, folder: Path, workspace: Path | None, train: Sequence[Path]
) -> Training | None:
    """The first of these: the folders `train`; the workspace that is named, which must match the
    bundle; the one that the bundle lies in; the features that the bundle holds."""
    if train:
        return Training.of(bundle, train)
    above = (each for each in folder.resolve().parents if (each / params.PARAMS_FILE).is_file())
    if root := workspace or next(above, None):
        try:
            return _in_workspace(bundle, folder, root)
        except PvitError as error:
            if workspace:
                raise
            log.warning("The page will show no training images: %s", error)
    return Training.of(bundle) if bundle.known_rows else None


def _in_workspace(bundle: Bundle, folder: Path, root: Path) -> Training:
    """All training images, where a bundle holds the features of only a sample."""
    catalog, manifest = Catalog(params.load(root)), bundle.manifest
    name = manifest.choice.classifier
    listed = catalog.config.has_train and name in catalog.networks
    if not listed or catalog.manifest(name).identity != manifest.network(folder, name).identity:
        raise PvitError(f"The workspace {root} does not hold this bundle's network {name}.")
    store, split = catalog.store(name, "train"), catalog.split("train")

    def features() -> Iterator[torch.Tensor]:
        return (torch.from_numpy(store.read("features", chunk)) for chunk in store.chunks)

    @cache
    def describe(row: int) -> tuple[str, str]:
        path, label, _ = split.image(row)
        return path, split.classes[label]

    return Training(Rereadable(features), describe, lambda row: split.image(row)[2])

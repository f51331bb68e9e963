"""The `bundle` stage: the chosen detector, its networks and its calibration, as one folder."""

import logging
import shutil
from functools import partial
from pathlib import Path

from pvit.bundle.format import NO_BUNDLE_FILE, BundleManifest
from pvit.calibration import check_rate
from pvit.errors import PvitError
from pvit.files import fingerprint, replacing, write_text
from pvit.fitting.threshold import KNOWN_SPLITS
from pvit.networks.spec import WEIGHTS_FILE
from pvit.terms import Choice
from stages.common.catalog import Catalog
from stages.common.rows import open_fitter
from stages.common.scores import choice_inputs
from stages.common.threshold import check_own_classifier
from stages.config import Config
from stores.scores import CHOICE_FOLDER, REMEDY

log = logging.getLogger(__name__)

NO_BUNDLE = "No bundle is made: its threshold is calibrated on a share of training images."


def run(config: Config) -> BundleManifest | None:
    """Write the bundle unless it is current. Without training images, leave only a note."""
    catalog, workspace = Catalog(config), config.workspace
    if not config.has_train:
        with replacing(workspace.bundle, workspace.work) as folder:
            # DVC warns of an empty folder.
            write_text(folder / NO_BUNDLE_FILE, f"{NO_BUNDLE}\n")
        log.info(NO_BUNDLE)
        return None
    rate = config.bundle.false_alarm_rate
    check_rate(rate, catalog.split("calibration").rows)
    for name in config.priors:
        if catalog.manifest(name).own_head:
            check_own_classifier(catalog, name)
    choice = Choice.read(workspace.scores / CHOICE_FOLDER, REMEDY, choice_inputs(catalog))
    read = ("val", *KNOWN_SPLITS)
    stores = [catalog.store_inputs(name, split) for name in choice.networks for split in read]
    inputs = fingerprint(choice.model_dump(mode="json"), stores, rate)
    if manifest := _current(workspace.bundle, inputs):
        log.info("The bundle is current.")
        return manifest
    from pvit.bundle.writing import write_bundle
    from pvit.fitting.assembly import assemble
    from pvit.fitting.keeping import relative_names

    fitter = open_fitter(catalog, ("train", *read))
    paths = catalog.store(config.guide, "train").column("paths").tolist()
    names = relative_names(paths, config.source_paths["train"])
    contents = assemble(fitter, choice, rate, config.seed, inputs, names)
    with replacing(workspace.bundle, workspace.work) as folder:
        return write_bundle(folder, contents, partial(_copy_network, catalog))


def _current(folder: Path, inputs: str) -> BundleManifest | None:
    try:
        manifest = BundleManifest.open(folder, inputs)
        for name, inner in manifest.folders.items():
            manifest.network(folder, name).verify(folder / inner, "")
    except PvitError:
        return None
    return manifest if manifest.rows else None


def _copy_network(catalog: Catalog, name: str, target: Path) -> None:
    """Copy a saved network, leaving out the settings and file names that made it."""
    source, manifest = catalog.network_folder(name), catalog.manifest(name)
    target.mkdir(parents=True)
    shutil.copyfile(source / WEIGHTS_FILE, target / WEIGHTS_FILE)
    manifest.model_copy(update={"settings": {}, "files": {}, "curves": {}}).write(target)

"""The last stage: the chosen detector, its networks and its calibration, as one folder."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from pvit.bundle.format import (
    CALIBRATION_FILE,
    DETECTOR_FILE,
    NO_BUNDLE_FILE,
    BundleManifest,
    digests,
    network_folder,
)
from pvit.calibration import check_rate
from pvit.errors import PvitError
from pvit.files import fingerprint, replacing, write_text
from pvit.networks.spec import WEIGHTS_FILE
from pvit.terms import Choice
from stages.common.catalog import Catalog
from stages.common.scores import choice_inputs
from stages.common.threshold import KNOWN_SPLITS, calibrated, check_own_classifier
from stages.config import Config
from stores.scores import CHOICE_FOLDER, REMEDY

if TYPE_CHECKING:
    from pvit.combination import Combination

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
    stores = [
        catalog.store_inputs(name, split) for name in choice.networks for split in KNOWN_SPLITS
    ]
    inputs = fingerprint(choice.model_dump(mode="json"), stores, rate)
    if manifest := _current(workspace.bundle, inputs):
        log.info("The bundle is current.")
        return manifest
    with replacing(workspace.bundle, workspace.work) as folder:
        return _write(folder, catalog, choice, inputs)


def _current(folder: Path, inputs: str) -> BundleManifest | None:
    try:
        manifest = BundleManifest.open(folder, inputs)
        for name, inner in manifest.folders.items():
            manifest.network(folder, name).verify(folder / inner, "")
    except PvitError:
        return None
    return manifest


def _write(folder: Path, catalog: Catalog, choice: Choice, inputs: str) -> BundleManifest:
    import torch
    from safetensors.torch import save

    from pvit.fitting.fitter import Fitter

    fitter = Fitter(catalog)
    detector = fitter.combination(choice.terms, choice.rare)
    networks = _needed_networks(catalog, choice, detector)
    result = calibrated(catalog, {n: fitter.combined_scores(detector, n) for n in KNOWN_SPLITS})
    result.check()
    for number, name in enumerate(networks):
        _copy_network(catalog, name, network_folder(folder, number))
    (folder / DETECTOR_FILE).write_bytes(save(detector.state()))
    (folder / CALIBRATION_FILE).write_bytes(save({"scores": torch.from_numpy(result.scores)}))
    manifest = BundleManifest(
        fingerprint=inputs,
        choice=choice,
        networks=networks,
        classes=catalog.manifest(choice.classifier).spec.classes,
        false_alarm_rate=catalog.config.bundle.false_alarm_rate,
        calibration_images=len(result.scores),
        threshold=result.threshold,
        test=result.test,
        test_by_class=result.by_class,
        files=digests(folder, len(networks)),
    )
    manifest.write(folder)
    return manifest


def _needed_networks(catalog: Catalog, choice: Choice, detector: "Combination") -> list[str]:
    """Those that the choice reads, and a prior whose logits a token or a guided energy takes."""
    pairs = zip(detector.terms, detector.detectors, strict=True)
    guided = {term.network for term, each in pairs if each.needs_prior}
    specs = {name: catalog.manifest(name).spec for name in choice.networks}
    priors = [s.prior for name, s in specs.items() if s.prior and (s.token or name in guided)]
    return list(dict.fromkeys([*priors, *choice.networks]))


def _copy_network(catalog: Catalog, name: str, target: Path) -> None:
    """Without the record of how it was made, which names the user's own files."""
    source, manifest = catalog.network_folder(name), catalog.manifest(name)
    manifest.verify(source, catalog.remedy(name))
    target.mkdir(parents=True)
    shutil.copyfile(source / WEIGHTS_FILE, target / WEIGHTS_FILE)
    manifest.model_copy(update={"settings": {}, "files": {}, "curves": {}}).write(target)

"""The last stage: the chosen detector, its networks and its calibration, as one folder."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from pvit.bundle_format import (
    CALIBRATION_FILE,
    DETECTOR_FILE,
    BundleManifest,
    FalseAlarms,
    digests,
    network_folder,
)
from pvit.calibration import check_rate, p_values, rate_interval
from pvit.errors import PvitError
from pvit.files import fingerprint, replacing
from pvit.networks.spec import WEIGHTS_FILE
from pvit.terms import Choice
from stages.catalog import Catalog
from stages.config import Config
from stages.scoring_inputs import choice_inputs
from stores.scores import CHOICE_FOLDER, REMEDY

if TYPE_CHECKING:
    from torch import Tensor

    from pvit.combination import Combination
    from stages.fitting import Fitter

log = logging.getLogger(__name__)


def run(config: Config) -> BundleManifest | None:
    """Write the bundle unless it is current. Without training images, leave its folder empty."""
    catalog, workspace = Catalog(config), config.workspace
    if not config.has_train:
        with replacing(workspace.bundle, workspace.work) as folder:
            folder.mkdir()
        log.info("No bundle is made: its threshold is calibrated on a share of training images.")
        return None
    rate = config.bundle.false_alarm_rate
    check_rate(rate, catalog.split("calibration").rows)
    choice = Choice.read(workspace.scores / CHOICE_FOLDER, REMEDY, choice_inputs(catalog))
    stores = [
        catalog.store_inputs(name, split)
        for name in choice.networks
        for split in ("calibration", "test")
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
    from safetensors.torch import save

    from stages.fitting import Fitter
    from stages.threshold import unseen_scores

    fitter, rate = Fitter(catalog), catalog.config.bundle.false_alarm_rate
    detector = fitter.combination(choice.terms)
    networks = _needed_networks(catalog, choice, detector)
    scores = (_scores(fitter, detector, split) for split in ("calibration", "test"))
    calibration, test = unseen_scores(catalog, networks, *scores)
    calibration = calibration.sort().values
    alarms = int((p_values(calibration, test) <= rate).sum())
    low, high = rate_interval(alarms, len(test))
    if low > 1.5 * rate:
        log.warning(
            "`test` raises clearly more false alarms than the chosen rate. Its images differ from "
            "the training images, or a prior was trained on those."
        )

    for number, name in enumerate(networks):
        _copy_network(catalog, name, network_folder(folder, number))
    (folder / DETECTOR_FILE).write_bytes(save(detector.state()))
    (folder / CALIBRATION_FILE).write_bytes(save({"scores": calibration}))
    manifest = BundleManifest(
        fingerprint=inputs,
        choice=choice,
        networks=networks,
        classes=catalog.manifest(choice.classifier).spec.classes,
        false_alarm_rate=rate,
        calibration_images=len(calibration),
        test=FalseAlarms(alarms=alarms, images=len(test), low=low, high=high),
        files=digests(folder, len(networks)),
    )
    manifest.write(folder)
    return manifest


def _scores(fitter: "Fitter", detector: "Combination", split: str) -> "Tensor":
    import torch

    from stages.fitting import OnDevice

    names = list(dict.fromkeys(term.network for term in detector.terms))
    stores = [fitter.catalog.store(name, split) for name in names]
    chunks = zip(*(OnDevice(store, fitter.hardware) for store in stores), strict=True)
    scores = torch.cat([detector.score(dict(zip(names, c, strict=True))).cpu() for c in chunks])
    if not (finite := scores.isfinite()).all():
        path = stores[0].column("paths")[int(finite.int().argmin())]
        raise PvitError(f"The detector gave NaN or infinity for {path}.")
    return scores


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

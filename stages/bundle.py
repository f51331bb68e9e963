"""The `bundle` stage: the chosen detector, its networks and its calibration, as one folder."""

import logging
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pvit.bundle.format import NO_BUNDLE_FILE, BundleManifest
from pvit.bundle.marks import read_marks
from pvit.calibration import check_rate
from pvit.errors import PvitError
from pvit.files import content_digest, file_digest, fingerprint, replacing, write_text
from pvit.fitting.threshold import KNOWN_SPLITS
from pvit.networks.spec import WEIGHTS_FILE
from pvit.terms import Choice
from stages.common.catalog import Catalog
from stages.common.examples import by_class, unlabelled
from stages.common.rows import open_fitter
from stages.common.scores import choice_inputs
from stages.common.threshold import check_own_classifier
from stages.config import Config
from stores.scores import CHOICE_FOLDER, REMEDY

if TYPE_CHECKING:
    from pvit.bundle.writing import Contents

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
    for name in catalog.priors:
        if catalog.manifest(name).own_head:
            check_own_classifier(catalog, name)
    choice = Choice.read(workspace.scores / CHOICE_FOLDER, REMEDY, choice_inputs(catalog))
    read = ("val", *KNOWN_SPLITS)
    stores = [catalog.store_inputs(name, split) for name in choice.networks for split in read]
    examples, digests = _examples(config, catalog.manifest(choice.classifier).spec.classes)
    inputs = fingerprint(choice.model_dump(mode="json"), stores, rate, *digests)
    if manifest := _current(workspace.bundle, inputs):
        log.info("The bundle is current.")
        return manifest
    from pvit.bundle.writing import write_bundle
    from pvit.fitting.assembly import assemble
    from pvit.fitting.keeping import relative_names

    fitter = open_fitter(catalog, ("train", *read))
    paths = catalog.store(catalog.guide, "train").column("paths").tolist()
    names = relative_names(paths, config.source_paths["train"])
    contents = assemble(fitter, choice, rate, config.seed, inputs, names)
    if digests:
        contents = _taught(catalog, contents, examples)
    with replacing(workspace.bundle, workspace.work) as folder:
        return write_bundle(folder, contents, partial(_copy_network, catalog))


def _examples(config: Config, classes: list[str]) -> tuple[dict[str, Any], list[Any]]:
    """The arguments of `teach`, and each example's mark with a digest of its content."""

    def located(paths: list[str]) -> list[str]:
        return [str(config.path(path)) for path in paths]

    unknown = unlabelled(located(config.bundle.unknown))
    known, labels = by_class(located(config.bundle.known), classes), located(config.bundle.labels)
    sets: list[tuple[Any, Any]] = [(False, unknown), *known.items()]
    for marks in (read_marks(path, classes) for path in labels):
        sets += [(False, marks.unknown), *marks.known.items()]
    digests = [
        (mark, content_digest(image) if isinstance(image, bytes) else file_digest(Path(image)))
        for mark, images in sets
        for image in images
    ]
    return {"unknown": unknown, "known": known, "labels": labels}, digests


def _taught(catalog: Catalog, contents: "Contents", examples: dict[str, Any]) -> "Contents":
    from pvit.bundle.detecting import Bundle, hardware_for

    networks = {name: catalog.network(name) for name in contents.manifest.networks}
    runtime = catalog.config.runtime
    hardware = hardware_for(networks, runtime.device, runtime.precision, runtime.backend)
    taught = Bundle(contents, networks, hardware).teach(**examples)
    log.info(taught.changes)
    manifest = taught.manifest.model_copy(update={"fingerprint": contents.manifest.fingerprint})
    return taught.contents._replace(manifest=manifest)


def _current(folder: Path, inputs: str) -> BundleManifest | None:
    try:
        manifest = BundleManifest.open(folder, inputs)
        for name, inner in manifest.folders.items():
            manifest.network(folder, name).verify(folder / inner, "")
    except PvitError:
        return None
    return manifest if manifest.has_rows else None


def _copy_network(catalog: Catalog, name: str, target: Path) -> None:
    """Copy a saved network, leaving out the settings and file names that made it."""
    source, manifest = catalog.network_folder(name), catalog.manifest(name)
    target.mkdir(parents=True)
    shutil.copyfile(source / WEIGHTS_FILE, target / WEIGHTS_FILE)
    blank: dict[str, object] = {"settings": {}, "files": {}, "curves": {}, "rehearsal": None}
    manifest.model_copy(update=blank).write(target)

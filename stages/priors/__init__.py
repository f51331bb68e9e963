"""The `precompute-priors` stage: store each prior's logits and features for every split."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from pvit.errors import PvitError
from pvit.files import file_digest, remove, replacing, write_text
from stages.common.catalog import Catalog, prior_files, prior_source
from stages.common.ranks import Ranks, join_ranks
from stages.common.threshold import check_own_classifier
from stages.common.upkeep import remove_unlisted, stale_stores
from stages.config import Config
from stores.rehearsals import FAR, write_rehearsal
from stores.selection import Selection

if TYPE_CHECKING:
    from pvit.networks.network import Network
    from stages.common.inference import Inference

log = logging.getLogger(__name__)

MIN_ROWS_TO_CHECK_HEAD = 500


def run(config: Config, names: Sequence[str] | None = None) -> None:
    """Bring the stores of the named priors, or of all, up to date."""
    if unknown := [name for name in names or () if name not in config.priors]:
        raise PvitError(f"There is no prior {unknown[0]!r}; the priors are {list(config.priors)}.")
    catalog = Catalog(config)
    catalog.splits(config.splits)
    with join_ranks() as ranks:
        if not ranks.on_first(catalog.has_selection):
            from stages.priors.selection import write_selection

            write_selection(catalog, ranks)
        if unused := [name for name in names or () if name not in catalog.priors]:
            raise PvitError(f"{unused[0]} was not selected. To use it anyway, unset its `try_at`.")
        names = list(names or catalog.priors)
        # A factory may load anything, so only building it shows whether it has changed.
        outdated = ranks.on_first(
            lambda: [
                name
                for name in names
                if prior_source(config, name).library == "factory" or not catalog.has_network(name)
            ]
        )
        kept = [name for name in names if name not in outdated]
        wanted = ranks.on_first(lambda: stale_stores(catalog, kept))
        if outdated or wanted:
            _compute(catalog, ranks, outdated, wanted)
        else:
            log.info("The priors' stores are current.")
        ranks.on_first(lambda: _finish(catalog, names))


def _compute(
    catalog: Catalog, ranks: Ranks, outdated: list[str], wanted: dict[str, list[str]]
) -> None:
    """Make the `outdated` priors anew, then fill their stores and the others' `wanted` ones."""
    from stages.common.inference import Inference
    from stages.common.priors import load_from_source, show_whole_frame
    from stages.priors.own_head import adopt_own_head, check_own_head, knows_classes

    config = catalog.config
    known = "val" if config.has_train else "test"
    classes = catalog.split(known).classes
    networks = {name: load_from_source(config, name) for name in outdated}
    networks |= {name: catalog.network(name) for name in dict.fromkeys(chain(*wanted.values()))}
    for name in outdated:
        if knows_classes(config, name, networks[name], classes):
            ranks.on_first(partial(check_own_classifier, catalog, name))
    heads = {name: adopt_own_head(config, name, networks[name], classes) for name in outdated}
    fitted = [name for name in outdated if not heads[name]]
    for name in fitted:
        show_whole_frame(config, name, networks[name])
    for name in outdated:
        _log_preprocessing(config, name, networks[name])
    inference = Inference(catalog, ranks, networks)
    # A head that is kept is checked before the long work, where `val` is large enough to judge it.
    small = config.has_train and catalog.split(known).rows < MIN_ROWS_TO_CHECK_HEAD
    judged_on = [known, "train"] if small else [known]
    for split in judged_on:
        inference.compute(split, outdated)
    for name in outdated:
        if name not in fitted:
            ranks.on_first(partial(check_own_head, inference, name, heads[name], judged_on))
    if fitted and not small:
        inference.compute("train", outdated)
    for name in outdated:
        ranks.on_first(partial(_save, inference, name, name in fitted))
    catalog.forget()
    more = ranks.on_first(lambda: stale_stores(catalog, outdated))
    inference.fill({split: wanted.get(split, []) + more.get(split, []) for split in wanted | more})


def _log_preprocessing(config: Config, name: str, network: "Network") -> None:
    """A state dict or a function does not say how the model's images were prepared."""
    spec = network.spec
    if config.priors[name].weights or spec.library == "factory":
        log.info(
            "%s is given images as: %s%s. If it was trained otherwise, set `size`, `frame`, "
            "`crop`, `interpolation`, `mean` or `std` in priors.%s.",
            name,
            spec.preprocessing,
            ", with transform_input" if spec.arguments.get("transform_input") else "",
            name,
        )


def _save(inference: "Inference", name: str, fit: bool) -> None:
    from pvit.fitting.far import far_features
    from pvit.fitting.heads import collect, fit_head

    catalog, network = inference.catalog, inference.networks[name]
    if fit:
        classes = catalog.split("train").classes
        train, val = (
            collect(inference.labelled(name, split, classes), len(classes))
            for split in ("train", "val")
        )
        network.set_head(fit_head(train, val, len(classes)), classes)
    files = {role: file_digest(path) for role, path in prior_files(catalog.config, name).items()}
    with replacing(catalog.network_folder(name), catalog.workspace.work) as folder:
        origin: dict[str, Any] = {"settings": catalog.settings(name), "files": files}
        origin["own_head"] = not fit
        if catalog.config.has_train:
            far = {FAR: far_features(network, inference.hardware).numpy()}
            origin["rehearsal"] = write_rehearsal(folder, far)
        network.save(folder, catalog.inputs(name), **origin)


def _finish(catalog: Catalog, current: list[str]) -> None:
    """Drop what is no longer listed, and write the two files that later DVC stages depend on.

    They change only with what training reads, and with the other known splits, so a new OOD set
    retrains nothing.
    """
    config, root = catalog.config, catalog.workspace.priors
    if not all(name in current or catalog.has_network(name) for name in catalog.priors):
        return
    summaries = {
        "for-training.json": (catalog.read_in_training, ("train", "val")),
        "for-bundle.json": (catalog.priors, ("train", "val", "calibration", "test")),
    }
    for file, (names, splits) in summaries.items():
        stores = {
            f"{name}/{split}": catalog.store_inputs(name, split)
            for name in names
            for split in splits
            if split in config.splits
        }
        write_text(root / file, json.dumps(stores, indent=1) + "\n", catalog.workspace.work)
    remove_unlisted(catalog, root, catalog.priors)
    # The sample's rows of the priors that lost are kept, for when the images change.
    parts, sampled = catalog.workspace.parts / "priors", []
    if catalog.selection:
        sampled = catalog.selection.sampled
    elif not config.has_overrides:
        remove(root / Selection.FILE)
    for path in [p for p in parts.glob("*") if p.name not in sampled] if sampled else [parts]:
        remove(path)

"""The `train` stage: train PViT and ViPER from images and the prior's stored logits."""

import logging
from functools import partial

from pvit.errors import PvitError, is_gpu_full
from pvit.files import remove, replacing
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks, join_ranks
from stages.common.upkeep import remove_unlisted
from stages.config import Config
from stages.predict import predict
from stores.rehearsals import write_rehearsal
from stores.tables import write_csv

log = logging.getLogger(__name__)

CURVE_COLUMNS = {
    "train": ["network", "step", "epoch", "loss", "accuracy", "learning_rate"],
    "val": ["network", "step", "epoch", "loss", "accuracy"],
}


def run(config: Config, then_predict: bool = True) -> None:
    """Train what is not current, and with `then_predict` fill the networks' stores too."""
    catalog = Catalog(config)
    with join_ranks() as ranks:
        if not catalog.trained:
            log.info("There is nothing to train.")
        else:
            for split in ("train", "val"):
                ranks.on_first(catalog.store(catalog.guide, split).verify)
        for name in catalog.trained:
            if ranks.on_first(partial(catalog.has_network, name)):
                log.info("%s is current.", name)
            else:
                _train(catalog, name, ranks)
        ranks.on_first(lambda: _finish(catalog))
        if then_predict:
            predict(catalog, ranks)


def _train(catalog: Catalog, name: str, ranks: Ranks) -> None:
    from pvit.fitting.rehearsal import to_arrays
    from pvit.hardware import Hardware
    from stages.train.levels import choose_level
    from stages.train.loop import train
    from stages.train.start import Start

    checkpoint, runtime = catalog.workspace.checkpoints / name, catalog.config.runtime
    try:
        start = Start(catalog, name, Hardware.choose(runtime.device, runtime.precision))
        level, rehearsed = ranks.on_first(lambda: choose_level(start))
        network, curves = train(start, level, ranks, checkpoint)
    except RuntimeError as error:
        if not is_gpu_full(error):
            raise
        raise PvitError(
            "The GPU ran out of memory in training. Free some, raise train.frozen, or lower "
            "image_size or train.batch_size."
        ) from None

    def save() -> None:
        with replacing(catalog.network_folder(name), catalog.workspace.work) as folder:
            digest = write_rehearsal(folder, to_arrays(rehearsed)) if rehearsed else None
            origin = {"settings": catalog.settings(name), "curves": curves, "rehearsal": digest}
            network.save(folder, catalog.inputs(name), **origin)
        remove(checkpoint)

    ranks.on_first(save)
    catalog.forget()


def _finish(catalog: Catalog) -> None:
    """Write the curves for `dvc plots`, and drop networks that are no longer listed."""
    names, workspace = catalog.trained, catalog.workspace
    for kind, columns in CURVE_COLUMNS.items():
        rows = [
            {"network": name, **point}
            for name in names
            for point in catalog.manifest(name).curves[kind]
        ]
        write_csv(workspace.curves / f"{kind}.csv", columns, rows, workspace.work)
    remove_unlisted(catalog, workspace.weights, names)

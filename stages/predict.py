"""Run the trained networks over every split, into the same kind of store as the priors'."""

import logging

from pvit.files import remove
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks, join_ranks
from stages.common.upkeep import remove_unlisted, stale_stores
from stages.config import Config

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    with join_ranks() as ranks:
        predict(Catalog(config), ranks)


def predict(catalog: Catalog, ranks: Ranks) -> None:
    workspace = catalog.workspace
    if wanted := ranks.on_first(lambda: stale_stores(catalog, catalog.trained)):
        from stages.common.inference import Inference

        networks = {name: catalog.network(name) for name in catalog.trained}
        Inference(catalog, ranks, networks, catalog.guide).fill(wanted)
    elif catalog.trained:
        log.info("The trained networks' stores are current.")
    if ranks.rank == 0:
        remove_unlisted(catalog, workspace.predictions, catalog.trained)
        remove(workspace.parts / "trained")

"""Run the frozen priors once over all images, and copy their features to each nested workspace."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from stages.common.catalog import Catalog
from stages.common.inference import Inference
from stages.common.ranks import Ranks
from stages.priors import load_from_source, show_whole_frame

log = logging.getLogger(__name__)


class SharedFeatures:
    """No head is fitted here. Features that the workspace's stores hold are not computed again."""

    def __init__(self, catalog: Catalog, splits: Sequence[str]) -> None:
        networks = {name: load_from_source(catalog.config, name) for name in catalog.config.priors}
        for name, network in networks.items():
            show_whole_frame(catalog.config, name, network)
            if network.spec.classes:
                log.warning(
                    "%s is a trained classifier. Its head is not used, but if it was trained on "
                    "the unknown classes, the figures are too good.",
                    name,
                )
        inference = Inference(catalog, Ranks(), networks)
        self.parts = inference.parts
        self.places: dict[str, tuple[str, int]] = {}
        for name, split in catalog.splits(splits).items():
            inference.compute(name, list(networks))
            for shard in split.shards:
                digests = enumerate(shard.index().digests)
                self.places |= {digest: (shard.key, row) for row, digest in digests}

    def copy_to(self, nested: Catalog) -> None:
        """Leave the features where `precompute-priors` looks for work that is already done."""
        for parts in self.parts.values():
            theirs = replace(parts, root=nested.workspace.parts / parts.root.name)
            read = lru_cache(maxsize=1024)(parts.read)
            for split in nested.splits(nested.config.splits).values():
                for shard in split.shards:
                    places = (self.places[digest] for digest in shard.index().digests)
                    theirs.write(shard.key, np.stack([read(key)[row] for key, row in places]))

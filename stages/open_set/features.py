"""Run the frozen priors once over all images, and copy their features to each nested workspace."""

import logging
from collections.abc import Sequence

from stages.common.catalog import Catalog
from stages.common.inference import Inference
from stages.common.priors import load_for_features, tried_priors
from stages.common.ranks import Ranks
from stores.digests import packed_digests
from stores.parts import Parts

log = logging.getLogger(__name__)


class SharedFeatures:
    """No head is fitted here. Features that the workspace's stores hold are not computed again."""

    def __init__(self, catalog: Catalog, splits: Sequence[str]) -> None:
        config = catalog.config
        wanted = (*config.required_priors, *config.named_networks, *tried_priors(config))
        names = [name for name in config.priors if name in wanted]
        networks = {name: load_for_features(config, name) for name in names}
        for name, network in networks.items():
            if network.spec.classes:
                log.warning(
                    "%s is a trained classifier. Its head is not used, but if it was trained on "
                    "the unknown classes, the figures are too good.",
                    name,
                )
        inference = Inference(catalog, Ranks(), networks)
        self.parts = inference.parts
        for split in splits:
            inference.compute(split, list(networks))

    def copy_to(self, nested: Catalog) -> None:
        """Leave the features where `precompute-priors` looks for work that is already done."""
        for parts in self.parts.values():
            theirs = Parts(nested.workspace.parts / parts.root.name, parts.body, parts.width)
            for digests in packed_digests(map(nested.workspace.shards, nested.config.sources)):
                theirs.write(digests, parts.read(digests))

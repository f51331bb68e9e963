"""A workspace inside the user's, which holds only one set of known classes."""

from collections.abc import Iterator, Sequence

from pvit.files import fingerprint
from stages.common.catalog import Catalog, prior_source
from stages.config import Config
from stages.open_set.protocol import OUTSIDE_SET
from stages.pack import pack_items
from stores.sources import Item

OTHERS = "others"
TRAINING_SPLITS = ("train", "val", "calibration")


def items_of(catalog: Catalog, splits: Sequence[str]) -> Iterator[Item]:
    """The splits are opened only when their images are read."""
    for split in catalog.splits(splits).values():
        yield from split.items()


def nested_config(config: Config, known: Sequence[str], unknown_sets: Sequence[str]) -> Config:
    """The user's settings, except that no prior keeps a head that has seen other classes."""
    priors = {
        name: prior.model_copy(
            update={
                "model": str(prior_source(config, name)),
                "weights": prior.weights and str(config.path(prior.weights)),
                "classes": None,
                "own_head": False,
            }
        )
        for name, prior in config.priors.items()
    }
    sources = {
        "id": {"train": "train", "test": "test"},
        "ood": {name: name for name in unknown_sets},
        "near": [],
        "new_to_priors": True,  # No bundle is made, so no test images are needed for a threshold.
    }
    changes = {
        "priors": priors,
        "data": config.data.model_copy(update=sources),
        "score": config.score.model_copy(update={"bootstrap": 1}),
    }
    root = config.workspace.work / "open-set" / fingerprint(list(known))[:12]
    root.mkdir(parents=True, exist_ok=True)
    return config.model_copy(update=changes).nested_at(root)


def pack_nested(catalog: Catalog, nested: Config, known: Sequence[str]) -> None:
    """The unknown classes' training images are left behind here, so no later step can see them.

    So are test images without a class, which may be of either side.
    """
    labelled = (item for item in items_of(catalog, ["test"]) if item.label is not None)
    streams = {
        "train": (item for item in items_of(catalog, TRAINING_SPLITS) if item.label in known),
        "test": (item for item in items_of(catalog, ["test"]) if item.label in known),
        f"ood-{OTHERS}": (item for item in labelled if item.label not in known),
        f"ood-{OUTSIDE_SET}": items_of(catalog, [f"ood-{OUTSIDE_SET}"]),
    }
    for source in nested.sources:
        pack_items(streams[source], nested, source)

"""The fingerprints that tell whether the scores and the choice of detector are current."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pvit
from pvit.files import file_digest, fingerprint
from stages.catalog import Catalog

# The code that turns stores into scores. Stores outlive an upgrade; scores are cheap to redo.
SCORING_MODULES = ("auto", "holdout", "head", "fitting", "evaluation", "score", "threshold")


@cache
def _code() -> str:
    library, stages = Path(pvit.__file__).parent, Path(__file__).parent
    files = [
        *sorted((library / "detectors").glob("*.py")),
        *(library / f"{name}.py" for name in ("metrics", "terms")),
        *(stages / f"{name}.py" for name in SCORING_MODULES),
    ]
    return fingerprint([file_digest(file) for file in files])


def _stores(catalog: Catalog, splits: Iterable[str]) -> list[str]:
    config = catalog.config
    present = [split for split in splits if split in config.splits]
    return [catalog.store_inputs(name, split) for name in config.networks for split in present]


def choice_inputs(catalog: Catalog) -> str:
    config = catalog.config
    networks = [(name, catalog.manifest(name).identity) for name in config.networks]
    settings = (config.bundle.detector, config.score.bank_size, config.seed, config.guide)
    return fingerprint(networks, _stores(catalog, ("train", "val")), settings, _code())


def score_inputs(catalog: Catalog) -> str:
    config = catalog.config
    settings = config.score.model_dump(mode="json", exclude={"guidance"})
    stores = _stores(catalog, config.splits)
    return fingerprint(
        choice_inputs(catalog), stores, list(config.splits), settings, config.data.near
    )

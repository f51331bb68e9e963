"""Open the stored scores, and tell whether they and the choice of detector are current."""

from collections.abc import Iterable

from pvit.detector_names import DetectorName
from pvit.errors import PvitError
from pvit.files import file_digest, fingerprint
from pvit.fitting.threshold import KNOWN_SPLITS, POOLED_SPLITS, Calibrated, calibrate
from pvit.versioning import stable_dump
from stages.common.catalog import Catalog
from stages.common.groups import training_manifest
from stages.common.rows import open_rows
from stages.config import Config
from stores.scores import AUTO, REMEDY, Scores

# Raise this when a change to the code changes scores. Stores outlive an upgrade; scores are redone.
SCORING_VERSION = 3


def _stores(catalog: Catalog, splits: Iterable[str]) -> list[str]:
    config = catalog.config
    present = [split for split in splits if split in config.splits]
    return [catalog.store_inputs(n, split) for n in sorted(catalog.networks) for split in present]


def _code(config: Config, detectors: Iterable[DetectorName]) -> list[str]:
    """The digests of the user's files that these detectors are in."""
    paths = [config.code_root / name.file for name in detectors if name.file]
    if missing := [path for path in paths if not path.is_file()]:
        raise PvitError(f"The detector file {missing[0]} does not exist.")
    return [file_digest(path) for path in paths]


def choice_inputs(catalog: Catalog) -> str:
    config = catalog.config
    manifests = {name: catalog.manifest(name) for name in sorted(catalog.networks)}
    networks = [(name, each.identity, each.rehearsal) for name, each in manifests.items()]
    settings = (config.bundle.detector, config.score.bank_size, config.seed, catalog.guide)
    # Other groups can leave every image in its split, and still change which of them count.
    groups = config.has_train and (training_manifest(config).groups_digest, config.data.find_copies)
    stores = _stores(catalog, ("train", "val"))
    pool = config.has_train and (catalog.split("calibration").rows, config.data.calibration_share)
    code = _code(config, config.bundled_detectors)
    return fingerprint(networks, stores, groups, pool, settings, SCORING_VERSION, *code)


def score_inputs(catalog: Catalog) -> str:
    config = catalog.config
    settings = stable_dump(config.score, exclude={"guidance"})
    stores = _stores(catalog, config.splits)
    code = _code(config, config.listed_detectors)
    return fingerprint(
        choice_inputs(catalog), stores, list(config.splits), settings, config.data.near, *code
    )


def current_scores(catalog: Catalog) -> Scores:
    """The stored scores, or a StaleError."""
    scores = Scores.read(catalog.workspace.scores, REMEDY, score_inputs(catalog))
    scores.verify(catalog.workspace.scores)
    return scores


def threshold_of(catalog: Catalog, scores: Scores) -> Calibrated:
    """The threshold that the bundle has at the current rate, and its false alarms."""
    columns, network = scores.columns(catalog.workspace.scores), scores.choice.classifier
    splits = [*POOLED_SPLITS, "test"] if scores.choice.pooled else KNOWN_SPLITS
    known = {split: columns[network, split, AUTO] for split in splits}
    rate, seed = catalog.config.bundle.false_alarm_rate, catalog.config.seed
    return calibrate(open_rows(catalog, splits), known, rate, seed)


def scored_splits(config: Config) -> list[str]:
    return ["test", *(f"ood-{name}" for name in config.data.ood)]

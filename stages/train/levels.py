"""Let a rehearsal choose how long and how deep a network is trained."""

import logging

from pvit.effort import level_of
from pvit.fitting.rehearsal import Rehearsed, score_folds
from pvit.fitting.weights import error, fixed_weights
from stages.train.rehearse import Rehearsal
from stages.train.schedule import DEEP, LIGHT, Level
from stages.train.start import Start

log = logging.getLogger(__name__)

# At medium effort, deep training is tried only where light training left at most this share of the
# frozen trunk's error. That marks a domain that the trunk does not know.
WORTH_TRYING = 0.8
# It is dropped at the first fold after which its error is over this share of light training's.
WORTH_KEEPING = 0.95


def choose_level(start: Start) -> tuple[Level, Rehearsed]:
    """The level, and its scores in the rehearsal. There are none if nothing was rehearsed."""
    catalog, config = start.catalog, start.catalog.config
    effort = level_of(config.effort, start.hardware.device.type)
    # A prior that has learnt the held-out classes would give them away.
    has_seen = any(catalog.manifest(name).specialised for name in catalog.priors)
    if effort == "low" or config.train.trunk == "scratch" or has_seen:
        return LIGHT, {}
    rehearsal = Rehearsal(start, config.seed)
    folds = range(len(rehearsal.folds))
    light = score_folds([rehearsal.play(fold, LIGHT) for fold in folds])
    if not light or config.train.epochs is not None:
        return LIGHT, light
    frozen = score_folds(rehearsal.frozen[start.prior or catalog.guide])
    if effort == "medium" and _error(light) > WORTH_TRYING * _error(frozen):
        return LIGHT, light
    deep: Rehearsed = {}
    for fold in folds:
        new = score_folds([rehearsal.play(fold, DEEP)])
        deep = {name: [*deep.get(name, ()), *new[name]] for name in new if name in (deep or new)}
        so_far = {name: own[: fold + 1] for name, own in light.items()}
        if _error(deep) > WORTH_KEEPING * _error(so_far):
            log.info("%s: longer, deeper training did not help in the rehearsal.", start.name)
            return LIGHT, light
    log.info("%s: longer, deeper training helped in the rehearsal.", start.name)
    return DEEP, deep


def _error(rehearsed: Rehearsed) -> float:
    return error({"": rehearsed}, fixed_weights({"": 1}))

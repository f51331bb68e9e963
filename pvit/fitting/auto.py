"""Choose the detector that is deployed. Only the `train` and `val` splits are ever read here."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch

from pvit.combination import Combination
from pvit.detectors import create
from pvit.errors import PvitError
from pvit.fitting.fitter import Fitter
from pvit.fitting.heads import Sample, collect
from pvit.fitting.holdout import LEAST_CLASSES, Evidence, Ranking, rank_candidates
from pvit.fitting.rare import rare_classes
from pvit.terms import Choice, RareClasses, Term
from stages.common.catalog import Catalog
from stages.common.groups import counted_rows
from stages.common.scores import choice_inputs
from stages.config import Config
from stores.outputs import Store

FROZEN_SUM = ("fdbd", "rmds-shrunk", "knn")
TUNED_SUM = ("fdbd", "mahalanobis-shrunk", "knn-mean")
NO_FIT = "maxlogit"
# Beside a fine-tuned network, the frozen one's say: it hedges against features that have collapsed.
FROZEN_WEIGHT = 0.5
# The points of held-out AUROC by which a candidate must lead the fixed sum. Less is often noise.
MARGIN = 0.5
HOLDOUT_ROWS = 6000
HOLDOUT_CLASSES = 150


def choose(catalog: Catalog, fitter: Fitter) -> Choice:
    config = catalog.config
    if config.bundle.detector != "auto":
        terms = _named_terms(config.bundle.detector, config.networks)
        reason = "It is set in bundle.detector."
    elif not config.has_train:
        terms = [Term(network=config.guide, detector=NO_FIT)]
        reason = (
            "With no training images nothing can be fitted or held out, so the choice is fixed."
        )
    else:
        ranking, why_not = _rank_frozen(catalog, fitter)
        terms, reason = _choose_frozen(config, ranking, why_not)
        tuned, why = _choose_tuned(catalog, ranking)
        if tuned:
            weight = FROZEN_WEIGHT * len(TUNED_SUM) / len(terms)
            frozen = [term.model_copy(update={"weight": weight}) for term in terms]
            terms = [*(Term(network=tuned, detector=name) for name in TUNED_SUM), *frozen]
        reason = f"{why} {reason}".strip()
    combination = fitter.combination(terms)
    if len(terms) > 1:
        terms = _standardise(catalog, combination)
    return Choice(
        fingerprint=choice_inputs(catalog),
        terms=terms,
        classifier=_classifier(catalog, terms),
        reason=reason,
        rare=_rare(catalog, fitter, terms),
    )


def _rare(catalog: Catalog, fitter: Fitter, terms: list[Term]) -> RareClasses | None:
    """A detector that the user names stays as published, so only `auto` spares rare classes."""
    config = catalog.config
    if config.bundle.detector != "auto" or not config.has_train:
        return None
    train = catalog.split("train")
    labels = train.labels(train.classes)[counted_rows(config, train)]
    counts = np.bincount(labels, minlength=len(train.classes))
    if not len(positions := rare_classes(counts)):
        return None
    known = fitter.combined_scores(fitter.combination(terms), "val")
    return RareClasses(
        images={train.classes[position]: counts[position] for position in positions},
        network=next(term.network for term in terms if term.network in config.priors),
        level=np.quantile(known, 0.05),
        spread=known.std(),
    )


def _named_terms(text: str, networks: Sequence[str]) -> list[Term]:
    terms: list[Term] = []
    # A plus that belongs to a name, as in rmds++, is followed by no network.
    for part in re.split(r"\s*\+\s*(?=[\w.-]+/)", text.strip()):
        network, _, detector = part.partition("/")
        if network not in networks or not detector:
            raise PvitError(
                f"bundle.detector is `auto` or NETWORK/DETECTOR, with NETWORK one of "
                f"{', '.join(networks)}; not {part!r}."
            )
        terms.append(Term(network=network, detector=create(detector).name))
    return terms


def _rank_frozen(catalog: Catalog, fitter: Fitter) -> tuple[Ranking, str]:
    """The candidates' AUROC on held-out classes; and why, should there be none."""
    config = catalog.config
    classes = len(catalog.split("train").classes)
    too_few = f"{classes} classes are too few to hold some out"
    if seen := [name for name in config.priors if catalog.manifest(name).specialised]:
        return {}, f"{seen[0]} has learnt these classes, so none is new to it"
    if classes < LEAST_CLASSES:
        return {}, too_few
    # Among very many classes a seeded draw stands for all, which bounds the time and the memory.
    drawn = np.sort(np.random.default_rng(config.seed).permutation(classes)[:HOLDOUT_CLASSES])
    names = [catalog.split("train").classes[position] for position in drawn]
    evidence = {}
    for name in config.priors:
        manifest = catalog.manifest(name)
        own = np.array([manifest.spec.classes.index(each) for each in names])
        train, val = (_sample(catalog.store(name, split), own) for split in ("train", "val"))
        head = fitter.head(name).take(own) if manifest.own_head else None
        evidence[name] = Evidence(train, val, head)
    return rank_candidates(evidence, len(drawn), config.seed), too_few


def _sample(store: Store, drawn: np.ndarray) -> Sample:
    label = np.full(len(store.manifest.classes), -1)
    label[drawn] = np.arange(len(drawn))
    chunks = (
        {"features": store.read("features", n), "labels": label[store.read("labels", n)]}
        for n in store.chunks
    )
    return collect(chunks, len(drawn), HOLDOUT_ROWS)


def _choose_frozen(config: Config, ranking: Ranking, why_not: str) -> tuple[list[Term], str]:
    best = fixed = (tuple(config.priors), tuple(FROZEN_SUM))
    tried = f"With a third of the classes held out in turn, of {len(ranking)} candidates"
    if not ranking:
        reason = f"{why_not}. The prior's sum is the fixed one."
    elif max(ranking.values()) < ranking[fixed] + MARGIN:
        reason = (
            f"{tried} on the frozen features none led the fixed sum "
            f"(AUROC {ranking[fixed]:.1f}) by {MARGIN} points."
        )
    else:
        best = max(ranking, key=ranking.__getitem__)
        reason = (
            f"{tried} on the frozen features this one did best "
            f"(AUROC {ranking[best]:.1f}; the fixed sum had {ranking[fixed]:.1f})."
        )
    return [Term(network=name, detector=each) for name in best[0] for each in best[1]], reason


def _outclassed(prior: str, ranking: Ranking) -> bool:
    """Whether the best candidate has under half the held-out error of the best on this prior.

    That is more than fine-tuning can be expected to make up.
    """
    own = [figure for (networks, _), figure in ranking.items() if networks == (prior,)]
    return bool(own) and 100 - max(own) > 2 * (100 - max(ranking.values())) + MARGIN


def _right(catalog: Catalog, name: str) -> np.ndarray:
    """For each `val` image, whether the network classifies it rightly."""
    store = catalog.store(name, "val")
    predicted = np.concatenate([store.read("logits", n).argmax(axis=1) for n in store.chunks])
    return predicted == store.column("labels")


def _clear_lead(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `first` is right more often than `second` by two standard errors (McNemar)."""
    won, lost = int((first & ~second).sum()), int((second & ~first).sum())
    return won - lost > 2 * math.sqrt(won + lost)


def _choose_tuned(catalog: Catalog, ranking: Ranking) -> tuple[str | None, str]:
    """A trained network has seen every class, so holding classes out cannot judge it."""
    config = catalog.config
    if not config.trained:
        return None, ""
    name = config.trained[0]
    if config.train.trunk == "scratch":
        return (
            None,
            f"{name} is left out: trained from scratch, it has weaker features than a prior.",
        )
    trunk, prior = (catalog.manifest(each).spec.architecture for each in (name, config.guide))
    if trunk == prior and _outclassed(config.guide, ranking):
        return None, f"{name} is left out: its prior is far behind another on held-out classes."
    if _clear_lead(_right(catalog, config.guide), _right(catalog, name)):
        return None, f"{name} is left out: on `val` it is clearly less accurate than its prior."
    return name, (
        f"{name} is fine-tuned and about as accurate on `val` as its prior, or more, so it takes "
        "the fixed sum for such networks, and the frozen features count half."
    )


def _classifier(catalog: Catalog, terms: Sequence[Term]) -> str:
    """The most accurate on `val` among the networks that run anyway."""
    names = list(dict.fromkeys(term.network for term in terms))
    if len(names) == 1:
        return names[0]
    return max(names, key=lambda name: int(_right(catalog, name).sum()))


def _standardise(catalog: Catalog, combination: Combination) -> list[Term]:
    if not catalog.config.has_train:
        raise PvitError("A sum of detectors needs training images, to standardise its scores.")
    terms = []
    for term, detector in zip(combination.terms, combination.detectors, strict=True):
        parts = [detector.score(rows) for rows in catalog.store(term.network, "val")]
        terms.append(term.standardised(torch.cat(parts)))
    return terms

"""Choose the detector that is deployed. Only the `train` and `val` splits are ever read here."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from pvit.errors import PvitError
from pvit.fitting.fitter import Fitter
from pvit.fitting.holdout import MIN_CLASSES, NetworkSample, Ranking, rank_candidates
from pvit.fitting.rare import rare_classes
from pvit.terms import Choice, RareClasses, Term, named_terms

FROZEN_SUM = ("fdbd", "rmds-shrunk", "knn")
TUNED_SUM = ("fdbd", "mahalanobis-shrunk", "knn-mean")
ONE_CLASS_SUM = ("mahalanobis++", "knn-mean")
NO_FIT = "maxlogit"
# Weight of the frozen prior's scores, relative to the fine-tuned network's. They guard against
# features that collapsed in fine-tuning.
FROZEN_WEIGHT = 0.5
# The points of held-out AUROC by which a candidate must lead the fixed sum. Less is often noise.
MARGIN = 0.5
HOLDOUT_ROWS = 6000
HOLDOUT_CLASSES = 150


def choose(fitter: Fitter, detector: str = "auto", seed: int = 0, fingerprint: str = "") -> Choice:
    """`detector` is `auto`, or NETWORK/DETECTOR, or several of those joined by +."""
    rows = fitter.rows
    if detector != "auto":
        terms = named_terms(detector, list(rows.networks))
        reason = "It is set in bundle.detector."
    elif not rows.has_train:
        terms = [Term(network=rows.guide, detector=NO_FIT)]
        reason = "There are no training images, so it is a detector that needs no fit."
    elif len(rows.classes) == 1:
        terms = [Term(network=n, detector=each) for n in rows.priors for each in ONE_CLASS_SUM]
        reason = "With one class, this fixed sum is always used."
    else:
        ranking, why_not = _rank_frozen(fitter, seed)
        terms, reason = _choose_frozen(rows.priors, ranking, why_not)
        tuned, why = _choose_tuned(fitter, ranking)
        if tuned:
            weight = FROZEN_WEIGHT * len(TUNED_SUM) / len(terms)
            frozen = [term.model_copy(update={"weight": weight}) for term in terms]
            terms = [*(Term(network=tuned, detector=name) for name in TUNED_SUM), *frozen]
        reason = f"{why} {reason}".strip()
    terms = _fit_and_standardise(fitter, terms)
    return Choice(
        fingerprint=fingerprint,
        terms=terms,
        classifier=_classifier(fitter, terms),
        reason=reason,
        # A detector that the user names stays as published.
        rare=_rare(fitter, terms) if detector == "auto" and rows.has_train else None,
    )


def _rare(fitter: Fitter, terms: list[Term]) -> RareClasses | None:
    rows, train = fitter.rows, fitter.rows.splits["train"]
    counts = np.bincount(train.labels[train.counted], minlength=len(rows.classes))
    if not len(positions := rare_classes(counts)):
        return None
    known = fitter.combined_scores(fitter.combination(terms), "val")
    return RareClasses(
        images={rows.classes[position]: counts[position] for position in positions},
        network=next(term.network for term in terms if term.network in rows.priors),
        level=np.quantile(known, 0.05),
        spread=known.std(),
    )


def _rank_frozen(fitter: Fitter, seed: int) -> tuple[Ranking, str]:
    """The candidates' AUROC on held-out classes, and the reason to give if that is empty."""
    rows, classes = fitter.rows, len(fitter.rows.classes)
    too_few = f"{classes} classes are too few to compare detectors on"
    if seen := [name for name in rows.priors if rows.networks[name].specialised]:
        return {}, f"{seen[0]} was trained on these classes, so none is new to it"
    if classes < MIN_CLASSES:
        return {}, too_few
    # Use a seeded sample of the classes, to bound the time and the memory.
    drawn = np.sort(np.random.default_rng(seed).permutation(classes)[:HOLDOUT_CLASSES])
    label = np.full(classes, -1)
    label[drawn] = np.arange(len(drawn))
    samples = {}
    for name in rows.priors:
        train, val = (
            fitter.sample(name, split, label[rows.splits[split].labels], len(drawn), HOLDOUT_ROWS)
            for split in ("train", "val")
        )
        network = rows.networks[name]
        own = [network.spec.classes.index(rows.classes[position]) for position in drawn]
        head = network.head.take(own) if network.own_head else None
        samples[name] = NetworkSample(train, val, head)
    return rank_candidates(samples, len(drawn), seed), too_few


def _choose_frozen(priors: Sequence[str], ranking: Ranking, why_not: str) -> tuple[list[Term], str]:
    best = fixed = (tuple(priors), tuple(FROZEN_SUM))
    reason = f"{why_not}. The frozen features use the fixed sum."
    if ranking:
        reason = (
            f"{len(ranking)} sums on the frozen features were tested on classes held out of the "
            f"fit. The fixed sum had AUROC {ranking[fixed]:.1f}. "
        )
        if max(ranking.values()) < ranking[fixed] + MARGIN:
            reason += "It is kept, since no other was clearly better."
        else:
            best = max(ranking, key=ranking.__getitem__)
            reason += f"This one had {ranking[best]:.1f}."
    return [Term(network=name, detector=each) for name in best[0] for each in best[1]], reason


def _is_far_behind(prior: str, ranking: Ranking) -> bool:
    """Whether the best candidate has under half the held-out error of the best on this prior.

    That is more than fine-tuning can be expected to make up.
    """
    own = [figure for (networks, _), figure in ranking.items() if networks == (prior,)]
    return bool(own) and 100 - max(own) > 2 * (100 - max(ranking.values())) + MARGIN


def _is_correct(fitter: Fitter, name: str) -> np.ndarray:
    """For each `val` image, whether the network predicts its class."""
    columns = fitter.scores(name, "val", {})
    return columns["predicted"] == columns["labels"]


def _clear_lead(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `first` is correct more often than `second` by two standard errors (McNemar)."""
    won, lost = int((first & ~second).sum()), int((second & ~first).sum())
    return won - lost > 2 * math.sqrt(won + lost)


def _choose_tuned(fitter: Fitter, ranking: Ranking) -> tuple[str | None, str]:
    """The trained network to use, if any, and why. It saw every class, so none can be held out."""
    networks, guide = fitter.rows.networks, fitter.rows.guide
    name = next((name for name, each in networks.items() if each.training != "frozen"), None)
    if name is None:
        return None, ""
    if networks[name].training == "scratch":
        return None, f"{name} is left out: training from scratch gives weaker features."
    same_trunk = networks[name].spec.architecture == networks[guide].spec.architecture
    if same_trunk and _is_far_behind(guide, ranking):
        return None, f"{name} is left out: its prior is far behind another on held-out classes."
    if _clear_lead(_is_correct(fitter, guide), _is_correct(fitter, name)):
        return None, f"{name} is left out: on `val` it is clearly less accurate than its prior."
    return name, f"{name} is at least about as accurate as its prior, so its scores count double."


def _classifier(fitter: Fitter, terms: Sequence[Term]) -> str:
    """The most accurate on `val` among the networks that run anyway."""
    names = list(dict.fromkeys(term.network for term in terms))
    if len(names) == 1:
        return names[0]
    return max(names, key=lambda name: int(_is_correct(fitter, name).sum()))


def _fit_and_standardise(fitter: Fitter, terms: list[Term]) -> list[Term]:
    """The terms of a sum are standardised on `val`. A single one keeps its own scale."""
    detectors = fitter.combination(terms).detectors
    if len(terms) == 1:
        return terms
    if not fitter.rows.has_train:
        raise PvitError("A sum of detectors needs training images, to standardise its scores.")
    known = (
        fitter.scores(term.network, "val", {"score": detector})["score"]
        for term, detector in zip(terms, detectors, strict=True)
    )
    return [t.standardised(torch.from_numpy(own)) for t, own in zip(terms, known, strict=True)]

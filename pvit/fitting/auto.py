"""Choose the detector that is deployed. Only the `train` and `val` splits are ever read here."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pvit.detectors.kernel import KernelRidge
from pvit.errors import PvitError
from pvit.fitting.fitter import Fitter
from pvit.fitting.folds import Fold, make_folds
from pvit.fitting.pooling import HEAD_FREE, may_pool
from pvit.fitting.rare import rare_classes
from pvit.fitting.rehearsal import CANDIDATES, Rehearsed, play_frozen, score_folds
from pvit.fitting.rows import Rows
from pvit.fitting.weights import Scores, Weights, error, expect, fixed_weights, refine, summed
from pvit.terms import Choice, Expected, RareClasses, Term, named_terms

ONE_CLASS_SUM = ("mahalanobis++", "knn-mean")
NO_FIT = "maxlogit"
# A prior beside the network that was fine-tuned from it adds little, but guards against features
# that collapsed in fine-tuning.
TRUNK_WEIGHT = 0.5
# A fine-tuned network rules out pooling few images, so it must cut the error to this share.
TUNED_LEAD = 0.9


def choose(fitter: Fitter, detector: str = "auto", seed: int = 0, fingerprint: str = "") -> Choice:
    """`detector` is `auto`, or NETWORK/DETECTOR, or several of those joined by +."""
    rows, expected, pooled = fitter.rows, None, False
    if detector != "auto":
        terms = named_terms(detector, list(rows.networks))
        reason = "It is set in bundle.detector."
    elif not rows.has_train:
        terms = [Term(network=rows.guide, detector=NO_FIT)]
        reason = "There are no training images, so it is a detector that needs no fit."
    elif len(rows.classes) == 1:
        terms = [Term(network=n, detector=each) for n in rows.priors for each in ONE_CLASS_SUM]
        reason, pooled = "With one class, this fixed sum is always used.", may_pool(rows)
    else:
        weights, pooled, expected, reason = _weigh(fitter, seed)
        terms = _suitable(fitter, weights)
    terms = _fit_and_standardise(fitter, terms)
    return Choice(
        fingerprint=fingerprint,
        terms=terms,
        classifier=_classifier(fitter, terms),
        reason=reason,
        # A detector that the user names stays as published.
        rare=_rare(fitter, terms) if detector == "auto" and rows.has_train else None,
        pooled=pooled,
        expected=expected,
    )


def starting_weights(priors: Sequence[str], tuned: Mapping[str, str | None]) -> Weights:
    """`tuned` has each fine-tuned network's trunk."""
    scales = {name: TRUNK_WEIGHT if name in tuned.values() else 1.0 for name in priors}
    return fixed_weights(dict.fromkeys(tuned, 1.0) | scales)


def _weigh(fitter: Fitter, seed: int) -> tuple[Weights, bool, Expected | None, str]:
    """The weights, whether the images are pooled, what to expect, and the reason."""
    rows = fitter.rows
    folds, why_not = _folds(rows, seed)
    scores: dict[str, Rehearsed] = {}
    for name, network in rows.networks.items() if folds else ():
        if name in rows.priors:
            scores[name] = score_folds(play_frozen(network, folds, rows.classes))
        elif network.rehearsed:
            scores[name] = network.rehearsed
    if len(rows.classes) > KernelRidge.max_classes():  # It suited the folds, which have fewer.
        scores = {n: {d: own[d] for d in own if d != KernelRidge.name} for n, own in scores.items()}
    tuned, notes = {}, []
    for name in (name for name in rows.networks if name not in rows.priors):
        if name not in scores and (objection := _objection(fitter, name)):
            notes.append(f"{name} is left out: {objection}.")
            continue
        tuned[name] = rows.networks[name].trunk
        if scores and name not in scores:
            notes.append(f"{name} was not rehearsed, and has the fixed sum.")
    weights, pooled = _refined(scores, starting_weights(rows.priors, tuned)), False
    if may_pool(rows) and tuned.keys() <= scores.keys():
        frozen = {
            n: {d: scores[n][d] for d in HEAD_FREE if d in scores[n]}
            for n in rows.priors
            if n in scores
        }
        start = {k: w for k, w in starting_weights(rows.priors, {}).items() if k[1] in HEAD_FREE}
        plain = _refined(frozen, start)
        if not tuned or error(scores, weights) > TUNED_LEAD * error(scores, plain):
            weights, pooled = plain, True
    if not scores:
        return weights, pooled, None, " ".join([f"{why_not}, so it is the fixed sum.", *notes])
    labels = [rows.splits["train"].labels[fold.unknown] for fold in folds]
    expected = expect(summed(scores, weights), labels)
    used = {network for network, _ in weights}
    notes += [
        f"{name} added too little there, and is left out." for name in scores if name not in used
    ]
    reason = f"The weights come from a rehearsal with {expected.classes} held-out classes."
    return weights, pooled, expected, " ".join([reason, *notes])


def _refined(scores: Scores, weights: Weights) -> Weights:
    """A network that was not rehearsed keeps its weights."""
    judged = {key: weight for key, weight in weights.items() if key[0] in scores}
    return {key: weights[key] for key in weights if key not in judged} | refine(scores, judged)


def _folds(rows: Rows, seed: int) -> tuple[list[Fold], str]:
    """The folds, and the reason to give if there are none."""
    if seen := [name for name in rows.priors if rows.networks[name].specialised]:
        return [], f"{seen[0]} was trained on these classes, and none is new to it"
    folds = make_folds(rows.splits["train"].labels, rows.splits["val"].labels, seed)
    return folds, f"{len(rows.classes)} classes, with these images, are too few to hold some out"


def _suitable(fitter: Fitter, weights: Weights) -> list[Term]:
    """The terms whose detectors can be fitted on all the rows, with each network's together."""
    terms = []
    for network in dict.fromkeys(network for network, _ in weights):
        fitted, _ = fitter.fit(network, [d for d in CANDIDATES if (network, d) in weights])
        terms += [Term(network=network, detector=d, weight=weights[network, d]) for d in fitted]
    return terms


def _rare(fitter: Fitter, terms: list[Term]) -> RareClasses | None:
    rows, train = fitter.rows, fitter.rows.splits["train"]
    counts = np.bincount(train.labels[train.counted], minlength=len(rows.classes))
    if not len(positions := rare_classes(counts)):
        return None
    known = fitter.combined_scores(fitter.combination(terms), "val")
    return RareClasses(
        images={rows.classes[position]: counts[position] for position in positions},
        network=min((term.network for term in terms), key=lambda name: name not in rows.priors),
        level=np.quantile(known, 0.05),
        spread=known.std(),
    )


def _is_correct(fitter: Fitter, name: str) -> np.ndarray:
    """For each `val` image, whether the network predicts its class."""
    columns = fitter.scores(name, "val", {})
    return columns["predicted"] == columns["labels"]


def _clear_lead(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `first` is correct more often than `second` by two standard errors (McNemar)."""
    won, lost = int((first & ~second).sum()), int((second & ~first).sum())
    return won - lost > 2 * math.sqrt(won + lost)


def _objection(fitter: Fitter, name: str) -> str | None:
    """Why a trained network that was not rehearsed should be left out, if it should."""
    network = fitter.rows.networks[name]
    if network.training == "scratch":
        return "training from scratch gives weaker features"
    prior = network.trunk or fitter.rows.guide
    if _clear_lead(_is_correct(fitter, prior), _is_correct(fitter, name)):
        return f"on `val` it is clearly less accurate than {prior}"
    return None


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

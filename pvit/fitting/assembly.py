"""From a choice of detector to all that a bundle holds besides its networks."""

import numpy as np
import torch
from torch import Tensor

from pvit.bundle.format import BundleManifest
from pvit.combination import Combination
from pvit.fitting.confidence import fit_confidence
from pvit.fitting.fitter import Fitter
from pvit.fitting.threshold import KNOWN_SPLITS, calibrate
from pvit.terms import Choice


def assemble(
    fitter: Fitter, choice: Choice, false_alarm_rate: float, seed: int = 0, fingerprint: str = ""
) -> tuple[BundleManifest, Combination, Tensor]:
    """The manifest, the fitted detector, and the calibration scores in ascending order.

    The manifest lists no files until `write_bundle` has written them.
    """
    rows, detector = fitter.rows, fitter.combination(choice.terms, choice.rare)
    scores = {
        split: fitter.combined_scores(detector, split)
        if len(rows.splits[split].labels)
        else np.empty(0)
        for split in KNOWN_SPLITS
    }
    result = calibrate(rows, scores, false_alarm_rate, seed)
    result.check()
    # A prior is also needed where a prior token or a guided energy reads its logits.
    pairs = zip(detector.terms, detector.detectors, strict=True)
    guided = {term.network for term, each in pairs if each.needs_prior}
    specs = {name: rows.networks[name].spec for name in choice.networks}
    priors = [s.prior for name, s in specs.items() if s.prior and (s.token or name in guided)]
    manifest = BundleManifest(
        fingerprint=fingerprint,
        choice=choice.without_paths(),
        networks=list(dict.fromkeys([*priors, *choice.networks])),
        classes=specs[choice.classifier].classes,
        false_alarm_rate=false_alarm_rate,
        calibration_images=len(result.scores),
        threshold=result.threshold,
        test=result.test,
        test_by_class=result.by_class,
        confidence=fit_confidence(rows, choice.classifier, result.threshold),
        files={},
    )
    return manifest, detector, torch.from_numpy(result.scores)

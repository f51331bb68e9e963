"""From a choice of detector to all that a bundle holds besides its networks."""

from collections.abc import Sequence

import torch

from pvit.bundle.format import BundleManifest
from pvit.bundle.writing import Contents
from pvit.fitting.confidence import fit_confidence
from pvit.fitting.fitter import Fitter
from pvit.fitting.keeping import keep_rows
from pvit.fitting.pooling import fit_and_score
from pvit.fitting.threshold import KNOWN_SPLITS, calibrate
from pvit.terms import Choice


def assemble(
    fitter: Fitter,
    choice: Choice,
    false_alarm_rate: float,
    seed: int = 0,
    fingerprint: str = "",
    names: Sequence[str] = (),
) -> Contents:
    """The manifest lists no files until `write_bundle` has written them.

    `names` are those of the rows of `train`, as the bundle may reveal them.
    """
    rows, (detector, scores) = fitter.rows, fit_and_score(fitter, choice, KNOWN_SPLITS, seed)
    result = calibrate(rows, scores, false_alarm_rate, seed)
    result.check()
    # A prior is also needed where a prior token or a guided energy reads its logits.
    pairs = zip(detector.terms, detector.detectors, strict=True)
    guided = {term.network for term, each in pairs if each.needs_prior}
    specs = {name: rows.networks[name].spec for name in choice.networks}
    priors = [s.prior for name, s in specs.items() if s.prior and (s.token or name in guided)]
    kept = keep_rows(rows, choice, result.threshold, scores, names)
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
        has_rows=True,
        files={},
    )
    return Contents(manifest, detector, torch.from_numpy(result.scores), kept)

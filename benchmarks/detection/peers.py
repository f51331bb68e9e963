"""Every detector of pytorch-ood that runs on logits or features, on our features and our head."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from benchmarks.detectors import peer_scores
from pvit.detectors import create
from pvit.outputs import Head, Outputs

log = logging.getLogger(__name__)

# MCM and WeightedEBO are missing, since they need text embeddings and trained weights.
PLAIN = (
    *("MaxSoftmax", "MaxLogit", "EnergyBased", "Entropy", "GEN", "KLMatching", "OpenMax"),
    *("TemperatureScaling", "Mahalanobis", "RMD", "GMM", "SHE", "PNML", "NCI", "fDBD", "NNGuide"),
    *("LTS", "DICE(p=0.7)", "KNN(k=1)", "KNN(k=10)", "KNN(k=50)"),
)
# These read feature maps, and get the features as maps of one cell.
SHAPING = {"ReAct": "react", "ASH": "ash", "SCALE": "scale"}


def all_scores(
    train: Outputs, head: Head, parts: Sequence[Outputs]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each detector's name, and its scores of each part. One that fails on these rows is logged."""
    queries = Outputs.concatenate(Outputs(part.logits, part.features) for part in parts)
    width = train.features.shape[1]

    def score(name: str) -> Tensor:
        if own := SHAPING.get(name):
            return -peer_scores(own, create(own).settings, train, head, queries)
        return create(f"pytorch-ood:{name}").fit(train, head).score(queries)

    for name in (*PLAIN, *(f"ViM(d={width * n // 4})" for n in (1, 2, 3)), *SHAPING):
        try:
            scores = score(name)
        except (RuntimeError, ValueError) as error:
            log.warning("pytorch-ood's %s failed: %s", name, str(error).partition("\n")[0])
            continue
        if scores.isfinite().all():
            yield name, [own.numpy() for own in scores.split([len(part) for part in parts])]

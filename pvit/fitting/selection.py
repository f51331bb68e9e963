"""Choose among optional priors by a rehearsal on a sample of the images."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvit.fitting.folds import make_folds
from pvit.fitting.rehearsal import Rehearsed, play_frozen, score_folds
from pvit.fitting.rows import NetworkRows
from pvit.fitting.weights import FIXED_SUM, error, fixed_weights
from pvit.networks.spec import NetworkSpec
from pvit.outputs import Head, Outputs

# A prior costs time at every image, so it must lower the rehearsal's error by this share.
MIN_GAIN = 0.02
VAL_ROWS = 512


class Selected(NamedTuple):
    priors: list[str]
    best: str
    reason: str


def sample_sizes(classes: int) -> dict[str, int]:
    """How many of the first rows of each split the priors are compared on."""
    return {"train": max(1024, 20 * classes), "val": max(VAL_ROWS, 5 * classes)}


def unrehearsed(required: Sequence[str], optional: Sequence[str]) -> Selected:
    reason = f"There are too few classes to compare priors on, so {optional[0]} is added."
    return Selected([*required, optional[0]], optional[0], reason)


def select(
    features: Mapping[str, Mapping[str, Tensor]],
    labels: Mapping[str, np.ndarray],
    required: Sequence[str],
    seed: int,
) -> Selected:
    """`features` are by prior and split, and `labels` by split. There must be folds."""
    scores = {name: _rehearse(own, labels, seed) for name, own in features.items()}

    def error_of(names: Sequence[str]) -> float:
        return error(scores, fixed_weights(dict.fromkeys(names, 1)))

    chosen = list(required)
    while rest := [name for name in scores if name not in chosen]:
        best = min(rest, key=lambda name: error_of([*chosen, name]))
        if not error_of([*chosen, best]) < (1 - MIN_GAIN) * error_of(chosen):
            break
        chosen.append(best)
    verdicts = (
        f"{name} {'helps' if name in chosen else 'does not help'}"
        for name in scores
        if name not in required
    )
    reason = f"On classes held out of a sample: {'; '.join(verdicts)}."
    best = min(chosen, key=lambda name: error_of([name]))
    return Selected([name for name in scores if name in chosen], best, reason)


def _rehearse(
    features: Mapping[str, Tensor], labels: Mapping[str, np.ndarray], seed: int
) -> Rehearsed:
    classes = [str(number) for number in range(max(own.max() for own in labels.values()) + 1)]
    outputs = {
        split: [Outputs(own[:, :0], own, labels=torch.from_numpy(labels[split]))]
        for split, own in features.items()
    }
    spec = NetworkSpec.model_construct(classes=classes)  # type: ignore[call-arg]
    network = NetworkRows(spec, Head(torch.empty(0), torch.empty(0)), outputs)
    folds = make_folds(labels["train"], labels["val"], seed)
    return score_folds(play_frozen(network, folds, classes), list(FIXED_SUM))

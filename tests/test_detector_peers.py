"""The same scores as pytorch-ood, on the hidden layer of a network trained on real digits."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from benchmarks.detectors import SHARED, peer_scores
from pvit.detectors import create
from pvit.metrics import auroc
from pvit.outputs import Head, Outputs

CLASSES = 6


@pytest.fixture(scope="module")
def digits():
    """Training rows of the digits 0 to 5, the head, and other rows of all ten digits."""
    images, labels = load_digits(return_X_y=True)
    images = (images - images.mean(0)) / 16
    training = (np.arange(len(labels)) % 3 > 0) & (labels < CLASSES)
    network = MLPClassifier([24], learning_rate_init=0.01, tol=0.01, random_state=0)
    network.fit(images[training], labels[training])
    features = torch.tensor(images @ network.coefs_[0] + network.intercepts_[0]).relu().float()
    head = Head(
        torch.tensor(network.coefs_[1].T).float(), torch.tensor(network.intercepts_[1]).float()
    )
    outputs = Outputs(head(features), features, labels=labels)
    return outputs[training], head, outputs[::3]


@pytest.mark.parametrize("name", SHARED)
def test_same_scores_as_pytorch_ood(name, digits):
    train, head, queries = digits
    detector = create(name, **{"vim": {"dim": 12}, "knn": {"k": 50}}.get(name, {}))
    ours = detector.fit(train, head).score(queries)
    theirs = -peer_scores(name, detector.settings, train, head, queries).double()

    # The differences that docs/detectors.md states.
    theirs *= {"mahalanobis": 2 * len(train), "rmds": len(train), "gen": CLASSES}.get(name, 1)
    theirs -= 1 if name == "msp" else 0
    if name == "gen":
        unclamped = queries.logits.softmax(1).amin(1) > 1e-7
        assert unclamped.sum() > 100
        ours, theirs, queries = ours[unclamped], theirs[unclamped], queries[unclamped]

    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3 * theirs.std().item())
    known = queries.labels < CLASSES
    assert auroc(ours[known], ours[~known]) == pytest.approx(
        auroc(theirs[known], theirs[~known]), abs=0.05
    )

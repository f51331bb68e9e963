"""Fit plus score, against pytorch-ood with the same settings, on generated ReLU features.

At scale 1 there are 100,000 training rows of width 768, 1,000 classes and 10,000 queries. Both
sides start from the same tensors in memory, and neither is timed on the logits that it is given.
"""

from collections.abc import Iterator
from functools import partial

import torch
from pytorch_ood import detector as peers
from torch import Tensor, nn

from benchmarks.harness import Comparison, Options, in_turns, seconds
from pvit.detectors import Reference, create, fit_all, score_all
from pvit.outputs import Head, Outputs

ROWS, QUERIES, WIDTH, CLASSES = 100_000, 10_000, 768, 1_000
# The peer loops over the classes for these, which is slow and can strand a copy of the queries at
# each turn. So it gets this many queries at a time, and both sides are timed on only that many.
GAUSSIANS, GAUSSIAN_ROWS = ("mahalanobis", "rmds"), 1000

# The detectors that both have, with the settings that our defaults would derive from the data.
SHARED: dict[str, dict[str, int]] = {
    "msp": {},
    "maxlogit": {},
    "energy": {},
    "gen": {},
    "mahalanobis": {},
    "rmds": {},
    "vim": {"dim": 512},
    "knn": {"k": 50},
    "nnguide": {},
    "react": {},
    "ash": {},
    "scale": {},
    "fdbd": {},
    "nci": {},
}


@torch.no_grad()
def peer_scores(
    name: str, settings: dict[str, float], train: Outputs, head: Head, queries: Outputs
) -> Tensor:
    """Fit and run pytorch-ood's counterpart of a detector with these settings. Higher is OOD."""
    linear = nn.Linear(head.weight.shape[1], len(head.weight), device="meta")
    linear.weight, linear.bias = (nn.Parameter(part, requires_grad=False) for part in head)
    from_maps = nn.Sequential(nn.Flatten(), linear)
    build = {
        "msp": lambda: peers.MaxSoftmax(None),
        "maxlogit": lambda: peers.MaxLogit(None),
        "energy": lambda: peers.EnergyBased(None),
        "gen": lambda: peers.GEN(None, settings["gamma"], settings["top"]),
        "mahalanobis": lambda: peers.Mahalanobis(None),
        "rmds": lambda: peers.RMD(None),
        "vim": lambda: peers.ViM(None, settings["dim"], *head),
        "knn": lambda: peers.KNN(None, settings["k"]),
        "nnguide": lambda: peers.NNGuide(None, linear, settings["k"]),
        "react": lambda: peers.ReAct(None, from_maps, percentile=settings["percentile"] / 100),
        "ash": lambda: peers.ASH(None, from_maps, percentile=1 - settings["keep"]),
        "scale": lambda: peers.SCALE(None, from_maps, percentile=1 - settings["keep"]),
        "fdbd": lambda: peers.fDBD(None, linear),
        "nci": lambda: peers.NCI(None, linear, settings["alpha"]),
    }
    peer = build[name]()
    if hasattr(peer, "predict_logits"):
        return peer.predict_logits(queries.logits)
    if hasattr(peer, "predict_feature_maps"):
        if peer.requires_fit:
            peer.fit_feature_maps(train.features[..., None, None], train.labels)
        return peer.predict_feature_maps(queries.features[..., None, None])
    features, labels = train.features, torch.as_tensor(train.labels)
    if name == "knn":  # It searches with scikit-learn, so its rows must be in main memory.
        features, labels = features.cpu(), labels.cpu()
    peer.fit_features(features, labels)
    rows = GAUSSIAN_ROWS if name in GAUSSIANS else len(queries)
    return torch.cat([peer.predict_features(batch) for batch in queries.features.split(rows)])


def run(options: Options) -> Iterator[Comparison]:
    train, head, queries = generate(options)
    seconds(lambda: head(queries.features).logsumexp(1))  # Starts the device and its threads.
    for name, settings in SHARED.items():
        count = min(len(queries), GAUSSIAN_ROWS) if name in GAUSSIANS else len(queries)
        data = train, head, Outputs(queries.logits[:count], queries.features[:count])
        peer = partial(peer_scores, name, create(name, **settings).settings, *data)
        theirs, mine = in_turns(options.repeats, peer, partial(fit_and_score, *data, name))
        yield f"{name}, {count:,} queries", theirs, mine


def fit_and_score(train: Outputs, head: Head, queries: Outputs, *names: str) -> None:
    detectors = {name: create(name, **SHARED[name]) for name in names}
    if reasons := fit_all(detectors, Reference(train, head)):
        raise RuntimeError(f"The generated features should suit every detector: {reasons}")
    score_all(detectors, queries)


def generate(options: Options) -> tuple[Outputs, Head, Outputs]:
    """The training rows, their head, and the queries."""
    device, random = options.device, torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, WIDTH, generator=random)
    head = Head(centres / 40, torch.randn(CLASSES, generator=random) / 10)

    def draw(rows: int) -> Outputs:
        labels = torch.arange(rows) % CLASSES
        features = (centres[labels] + torch.randn(rows, WIDTH, generator=random)).relu_()
        return Outputs(head(features), features, labels=labels).to(device)

    train = draw(max(options.count(ROWS), 2 * CLASSES))
    queries = draw(options.count(QUERIES))
    return train, Head(head.weight.to(device), head.bias.to(device)), queries

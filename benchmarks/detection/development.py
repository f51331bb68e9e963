"""Compare methods and settings on classes held out of the training splits. No OOD image is read.

Each seed cuts the classes into other folds, and trains in another order. Fine-tuned folds are kept
in the workspace's `.work`. With `--set train.epochs=0`, only the frozen priors take part.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pipeline.tables import print_table
from pvit import metrics
from pvit.detectors import create
from pvit.files import fingerprint, replacing
from pvit.fitting.auto import starting_weights
from pvit.fitting.folds import make_folds
from pvit.fitting.rehearsal import CANDIDATES, FoldScores, Played, play_frozen, score_folds
from pvit.fitting.weights import Weights, fixed_weights, refine, summed
from pvit.hardware import Hardware
from pvit.outputs import Head, Outputs
from stages import params
from stages.common.catalog import Catalog
from stages.common.rows import open_rows
from stages.config import Config
from stages.train.rehearse import Rehearsal
from stages.train.schedule import LIGHT
from stages.train.start import Start
from stores.scores import GUIDED

PLAIN_SUM = ("fdbd", "rmds-shrunk", "knn")
DETECTORS = list(dict.fromkeys([*CANDIDATES, *PLAIN_SUM, "msp"]))

Figures = dict[str, dict[str, np.ndarray]]
"""By method and task: AUROC and FPR95 (N, 2) in each fold of each seed."""


def run(configs: Mapping[str, Config], against: Sequence[str], seeds: int, folds: int) -> None:
    figures = _measure(configs, seeds, folds)
    first = next(iter(figures.values()))
    print("AUROC / FPR95 on held-out classes, and the mean change with its paired 95% interval\n")
    _print(figures, dict.fromkeys(figures, first), "the first row")
    if against:
        others = {task: params.load(own.workspace.root, against) for task, own in configs.items()}
        print(f"\nWith {' '.join(against)}\n")
        _print(_measure(others, seeds, folds), figures, "the same row above")


def _measure(configs: Mapping[str, Config], seeds: int, folds: int) -> Figures:
    figures: Figures = {}
    for task, config in configs.items():
        pairs: dict[str, list[tuple[float, float]]] = {}
        for method, (known, unknown, _) in _methods(Catalog(config), seeds, folds):
            pair = metrics.auroc(known, unknown), metrics.fpr95(known, unknown)
            pairs.setdefault(method, []).append(pair)
        for method, own in pairs.items():
            figures.setdefault(method, {})[task] = np.array(own)
    return {method: own for method, own in figures.items() if len(own) == len(configs)}


def _methods(catalog: Catalog, seeds: int, count: int) -> Iterator[tuple[str, FoldScores]]:
    rows = open_rows(catalog, ("train", "val"), catalog.priors)
    played: dict[str, list[Played]] = {}
    for seed in range(seeds):
        folds = make_folds(rows.splits["train"].labels, rows.splits["val"].labels, seed)[:count]
        for name, network in rows.networks.items():
            played.setdefault(name, []).extend(play_frozen(network, folds, rows.classes))
        for name in catalog.trained:
            played.setdefault(name, []).extend(_tuned(catalog, name, seed, len(folds)))
    scores = {name: score_folds(own, DETECTORS) for name, own in played.items()}
    first, tuned = catalog.priors[0], dict.fromkeys(catalog.trained, catalog.trunk)
    sums: dict[str, Weights] = {
        f"{' + '.join(PLAIN_SUM)}, first prior": {(first, name): 1 for name in PLAIN_SUM},
        "kernel-ridge, first prior": {(first, "kernel-ridge"): 1},
        "fixed sum, first prior": fixed_weights({first: 1}),
        "fixed sum, selected priors": fixed_weights(dict.fromkeys(catalog.priors, 1)),
        **{f"fixed sum, {name} alone": fixed_weights({name: 1}) for name in tuned},
        "fixed sum, all networks": (start := starting_weights(catalog.priors, tuned)),
        "msp, PViT's prior": {(catalog.guide, "msp"): 1},
    }
    yield from ((method, own) for method, each in sums.items() for own in summed(scores, each))
    for own in played.get("pvit", ()):
        for name in GUIDED:
            yield name, FoldScores(*(create(name).score(part).numpy() for part in own[2:]))
    # The folds of one seed hold out different classes. A seed with one fold uses the other seeds'.
    total = len(played[first])
    group = total // seeds if total // seeds > 1 else total
    for fold in range(total if total > 1 else 0):
        rest = [
            other for other in range(total) if other != fold and other // group == fold // group
        ]
        seen = {
            name: {d: [own[d][other] for other in rest] for d in own if d in CANDIDATES}
            for name, own in scores.items()
        }
        yield "weights from the other folds", summed(scores, refine(seen, start))[fold]


def _tuned(catalog: Catalog, name: str, seed: int, count: int) -> Iterator[Played]:
    rehearsal = None
    for fold in range(count):
        key = fingerprint(catalog.inputs(name), name, list(LIGHT), seed, fold)
        file = catalog.workspace.work / "development" / key
        if not file.is_file():
            runtime = catalog.config.runtime
            hardware = Hardware.choose(runtime.device, runtime.precision)
            rehearsal = rehearsal or Rehearsal(Start(catalog, name, hardware), seed)
            head, *parts = rehearsal.play(fold, LIGHT)
            arrays = [head._asdict(), *(part.arrays() for part in parts)]
            with replacing(file) as path:
                save_file({f"{n}/{k}": own[k] for n, own in enumerate(arrays) for k in own}, path)
        saved: list[dict[str, torch.Tensor]] = [{} for _ in Played._fields]
        for key, tensor in load_file(file).items():
            saved[int(key[0])][key[2:]] = tensor
        yield Played(Head(**saved[0]), *(Outputs(**arrays) for arrays in saved[1:]))


def _print(figures: Figures, baselines: Figures, baseline: str) -> None:
    lines = []
    for method, tasks in figures.items():
        means = [own.mean(axis=0) for own in tasks.values()]
        cells = [f"{auroc:.1f} / {fpr95:.1f}" for auroc, fpr95 in (*means, np.mean(means, axis=0))]
        changes = [own - baselines[method][task] for task, own in tasks.items()]
        lines.append((method, *cells, *_paired(changes)))
    names = next(iter(figures.values()))
    print_table(["method", *names, "mean", f"AUROC over {baseline}", "FPR95"], [lines], left=1)


def _paired(changes: Sequence[np.ndarray]) -> Iterator[str]:
    """The mean over the tasks, with an interval from resampling each task's folds."""
    random = np.random.default_rng(0)
    draws = [own[random.integers(len(own), size=(2000, len(own)))].mean(axis=1) for own in changes]
    means = np.mean([own.mean(axis=0) for own in changes], axis=0)
    lows, highs = np.quantile(np.mean(draws, axis=0), [0.025, 0.975], axis=0)
    for mean, low, high in zip(means, lows, highs, strict=True):
        yield f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]"

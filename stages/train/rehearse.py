"""Fine-tune without some of the classes, to see how well the result tells them from the rest."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch

from pvit.errors import PvitError
from pvit.fitting.far import far_pixels
from pvit.fitting.folds import Fold, make_folds
from pvit.fitting.heads import fit_head
from pvit.fitting.rehearsal import Played, play_frozen
from pvit.hardware import send
from pvit.networks.network import Network
from pvit.networks.vit import ViTBody
from pvit.outputs import Head, Outputs
from pvit.prefetch import batched
from pvit.progress import progress
from stages.common.ranks import Ranks
from stages.common.rows import open_rows
from stages.train.batches import Batch, Row
from stages.train.learner import DIVERGED, Learner
from stages.train.schedule import Level, plan
from stages.train.start import Start
from stages.train.tokens import FrozenTokens


class Rehearsal:
    """In each fold, the prior's logits too come from a head without the held-out classes."""

    def __init__(self, start: Start, seed: int) -> None:
        catalog = start.catalog
        self.start, self.batches, names = start, start.batches("train"), catalog.read_in_training
        rows = open_rows(catalog, ("train", "val"), names)
        self.classes, self.config = rows.classes, catalog.config.model_copy(update={"seed": seed})
        self.folds = make_folds(rows.splits["train"].labels, rows.splits["val"].labels, seed)
        self.frozen = {n: play_frozen(rows.networks[n], self.folds, rows.classes) for n in names}

    def play(self, number: int, level: Level) -> Played:
        """Train on one fold's kept classes, and run the result over the fold's rows."""
        start, config, fold = self.start, self.config, self.folds[number]
        guide = self.frozen[start.catalog.guide][number]
        fit, known, unknown = self._rows(fold, guide)
        schedule = plan(config.train, level, len(fit))
        tokens = start.tokens(schedule.frozen)
        classes = [self.classes[each] for each in fold.kept]
        network = start.network(self._head(number, fit, known), classes, tokens.blocks)
        learner = Learner(network, config, schedule, tokens, start.hardware, Ranks())
        random, size = np.random.default_rng(config.seed), schedule.batch_size
        epochs = (
            random.permutation(len(fit))[: schedule.per_epoch * size]
            for _ in range(schedule.epochs)
        )
        order = batched((fit[row] for row in chain.from_iterable(epochs)), size)
        title = f"rehearse {start.name}, fold {number + 1} of {len(self.folds)}"
        with progress(title, total=schedule.steps * size) as bar:
            for step, batch in enumerate(self.batches.decode(order)):
                learner.step(step, batch)
                bar.update(size)
        parts = [
            self.batches.decode(batched(rows, start.at_once)) for rows in (fit, known, unknown)
        ]
        outputs = [_run(network, tokens, part) for part in (*parts, self._far(network, guide))]
        return Played(Head(*(part.cpu() for part in network.head)), *outputs)

    def _rows(self, fold: Fold, guide: Played) -> Iterator[list[Row]]:
        """The fit, known and unknown rows, with this fold's labels and prior logits."""
        for (split, numbers), own in zip(fold.splits_and_rows, guide[1:4], strict=True):
            labels = [-1] * len(own) if own.labels is None else own.labels.tolist()
            rows = zip(self.start.batches(split).take(numbers), own.logits, labels, strict=True)
            yield [row._replace(prior_logits=p.numpy(), label=label) for row, p, label in rows]

    def _head(self, number: int, fit: list[Row], known: list[Row]) -> Head:
        start = self.start
        if start.prior:
            return self.frozen[start.prior][number].head
        parts = (self.batches.decode(batched(rows, start.at_once)) for rows in (fit, known))
        train, val = map(start.sample, parts)
        return fit_head(train, val, len(self.folds[number].kept))

    def _far(self, network: Network, guide: Played) -> Iterator[Batch]:
        """The far images. If the prior has no logits for them, they get zeros."""
        images = far_pixels(network)
        count, device = len(images), self.start.hardware.device
        logits = guide.far.logits if len(guide.far) else torch.zeros(count, len(network.weight))
        keys = self.batches.split.rows + torch.arange(count)
        yield Batch(images, torch.full((count,), -1), send(logits, device), keys)


@torch.no_grad()
def _run(network: Network, frozen: FrozenTokens, batches: Iterator[Batch]) -> Outputs:
    body, parts = network.eval().body, []
    assert isinstance(body, ViTBody)
    with network.autocast():  # One context for all batches, so weights are converted once.
        for images, labels, prior, keys in batches:
            tokens = frozen(network, images, keys).float()
            features = body.finish(tokens, body.prior_token(prior), frozen.blocks)
            parts.append((features.float().cpu(), prior.cpu(), labels.cpu()))
    features, prior, labels = map(torch.cat, zip(*parts, strict=True))
    if not features.isfinite().all():
        raise PvitError(DIVERGED)
    return Outputs(network.head(features), features, prior, labels)

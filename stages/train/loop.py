"""One training loop, for PViT and ViPER, on one device or many."""

import logging
import math
import time
from pathlib import Path

import torch
from torch import nn

from pvit.errors import PvitError
from pvit.files import fingerprint
from pvit.networks.network import Network
from pvit.networks.spec import Curves
from pvit.progress import progress
from stages.common.ranks import Ranks
from stages.train.batches import Batches
from stages.train.learner import DIVERGED, Learner
from stages.train.schedule import LIGHT, Level, plan
from stages.train.start import Start
from stores.checkpoints import load_checkpoint, save_checkpoint

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 300
CURVE_POINTS = 50
VALIDATION_ROWS = 256


def train(start: Start, level: Level, ranks: Ranks, checkpoint: Path) -> tuple[Network, Curves]:
    """Train to the end, from the checkpoint if there is one. Resuming changes no result."""
    catalog, name, hardware = start.catalog, start.name, start.hardware
    config, schedule = (
        catalog.config,
        plan(catalog.config.train, level, catalog.split("train").rows),
    )
    inputs = catalog.inputs(name) if level == LIGHT else fingerprint(catalog.inputs(name), level)
    size, epochs = schedule.batch_size, schedule.epochs
    per_epoch, steps = schedule.per_epoch, schedule.steps
    if size < ranks.size:
        raise PvitError(f"train.batch_size must be at least the {ranks.size} processes.")
    tokens = start.tokens(schedule.frozen)
    network = start.network(start.head(), start.classes, tokens.blocks)
    training, validation = start.batches("train"), start.batches("val")
    learner = Learner(network, config, schedule, tokens, hardware, ranks)
    optimiser, passes = learner.optimiser, learner.passes
    step = 0
    curves: Curves = {"train": [], "val": []}
    if saved := load_checkpoint(checkpoint, inputs, network, optimiser):
        step, curves = saved.step, saved.curves
        log.info("%s: resuming at step %d of %d.", name, step, steps)
    share = math.ceil(size / ranks.size)
    if ranks.size > 1:
        passes.distribute(next(training.first(share, share)))
    place = f"{hardware}, in {ranks.size} processes" if ranks.size > 1 else hardware
    log.info("%s: %d epochs of %d steps, on %s.", name, epochs, per_epoch, place)

    saved_at, recent = time.monotonic(), []
    with progress(f"train {name}", total=steps * size, initial=step * size) as bar:
        for epoch in range(step // per_epoch, epochs):
            for batch in training.epoch(config.seed, epoch, size, step % per_epoch, ranks):
                rate = learner.rate(step)
                recent.append(learner.step(step, batch))
                step += 1
                bar.update(size)
                epoch_ended = step % per_epoch == 0
                if not epoch_ended and step % min(100, math.ceil(steps / CURVE_POINTS)):
                    continue
                point: dict[str, float] = {"step": step, "epoch": round(step / per_epoch, 3)}
                curves["train"].append({**point, **_means(recent), "learning_rate": rate})
                recent = []
                if ranks.rank == 0 and epoch_ended:
                    at_once = math.ceil(share / passes.count)
                    curves["val"].append(point | _validate(network, validation, at_once))
                overdue = time.monotonic() - saved_at > CHECKPOINT_SECONDS
                if ranks.rank == 0 and (epoch_ended or overdue):
                    save_checkpoint(checkpoint, inputs, step, curves, network, optimiser)
                    saved_at = time.monotonic()
    return network.eval(), curves


def _means(pairs: list[torch.Tensor]) -> dict[str, float]:
    loss, accuracy = torch.stack(pairs).mean(dim=0).tolist()
    if not math.isfinite(loss):
        raise PvitError(DIVERGED)
    return {"loss": round(loss, 5), "accuracy": round(100 * accuracy, 2)}


@torch.no_grad()
def _validate(network: Network, batches: Batches, size: int) -> dict[str, float]:
    network.eval()
    pairs: list[torch.Tensor] = []
    for batch in batches.first(VALIDATION_ROWS, size):
        logits = network(batch.images, batch.prior_logits).logits
        losses = nn.functional.cross_entropy(logits, batch.labels, reduction="none")
        pairs += torch.stack([losses, (logits.argmax(dim=1) == batch.labels).float()], dim=1)
    return _means(pairs)

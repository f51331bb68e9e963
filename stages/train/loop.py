"""One training loop, for PViT and ViPER, on one device or many."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pvit.errors import PvitError
from pvit.hardware import Hardware
from pvit.networks.network import Network
from pvit.networks.spec import Curves
from pvit.progress import progress
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks
from stages.config import Train
from stages.train.batches import Batches
from stages.train.objective import Objective
from stages.train.passes import Passes
from stages.train.start import starting_network
from stores.checkpoints import load_checkpoint, save_checkpoint

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 300
CURVE_POINTS = 50
VALIDATION_ROWS = 256


def choose_epochs(rows: int) -> int:
    """At least 1,500 images seen, within five passes. A pretrained trunk needs few steps."""
    return min(5, math.ceil(1500 / rows))


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Rises linearly to 1 over the warm-up, then falls linearly towards 0."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


def make_optimiser(network: Network, settings: Train) -> torch.optim.Optimizer:
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in learning if each.ndim in (2, 4)]},
        {"params": [each for each in learning if each.ndim not in (2, 4)], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def train(catalog: Catalog, name: str, ranks: Ranks, checkpoint: Path) -> tuple[Network, Curves]:
    """Train to the end, from the checkpoint if there is one. Resuming changes no result."""
    config, settings, inputs = catalog.config, catalog.config.train, catalog.inputs(name)
    hardware = Hardware.choose(config.runtime.device, config.runtime.precision)

    def batches(split: str, network: Network) -> Batches:
        data, store = catalog.split(split), catalog.store(config.guide, split)
        preprocessing = network.spec.preprocessing
        return Batches(data, store, preprocessing, hardware.device, config.runtime.workers)

    rows = catalog.split("train").rows
    size = min(settings.batch_size, rows)
    if size < ranks.size:
        raise PvitError(f"train.batch_size must be at least the {ranks.size} processes.")
    per_epoch, epochs = rows // size, settings.epochs or choose_epochs(rows)
    steps = per_epoch * epochs
    network = starting_network(catalog, name, hardware, batches)
    training, validation = batches("train", network), batches("val", network)
    optimiser = make_optimiser(network, settings)
    step = 0
    curves: Curves = {"train": [], "val": []}
    if saved := load_checkpoint(checkpoint, inputs, network, optimiser):
        step, curves = saved.step, saved.curves
        log.info("%s: resuming at step %d of %d.", name, step, steps)
    share = math.ceil(size / ranks.size)
    at_once = hardware.batch_size(network.spec.preprocessing.size)
    passes = Passes(Objective(network, settings), math.ceil(size // ranks.size / at_once))
    if ranks.size > 1:
        passes.distribute(next(training.first(share, share)))
    place = f"{hardware}, in {ranks.size} processes" if ranks.size > 1 else hardware
    log.info("%s: %d epochs of %d steps, on %s.", name, epochs, per_epoch, place)

    saved_at, recent = time.monotonic(), []
    with progress(f"train {name}", total=steps * size, initial=step * size) as bar:
        for epoch in range(step // per_epoch, epochs):
            for batch in training.epoch(config.seed, epoch, size, step % per_epoch, ranks):
                rate = settings.learning_rate * rate_factor(step, steps, settings.warmup)
                for group in optimiser.param_groups:
                    group["lr"] = rate
                network.train()
                # Reading the loss at every step would make the CPU wait for the GPU.
                recent.append(passes.backward(batch, _seed(config.seed, step, ranks.rank)))
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimiser.step()
                optimiser.zero_grad()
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


def _seed(*key: int) -> int:
    """Each step has its own random stream, so a checkpoint need not hold one."""
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def _means(pairs: list[torch.Tensor]) -> dict[str, float]:
    loss, accuracy = torch.stack(pairs).mean(dim=0).tolist()
    if not math.isfinite(loss):
        raise PvitError("The training loss is NaN or infinite. Lower train.learning_rate.")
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

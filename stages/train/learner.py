"""A network with its optimiser and its schedule: one step at a time."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pvit.hardware import Hardware
from pvit.networks.network import Network
from stages.common.ranks import Ranks
from stages.config import Config
from stages.train.batches import Batch
from stages.train.objective import Objective
from stages.train.passes import Passes
from stages.train.schedule import Schedule
from stages.train.tokens import FrozenTokens

DIVERGED = "The training loss is NaN or infinite. Lower train.learning_rate."


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Rises linearly to 1 over the warm-up, then falls linearly towards 0."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)


class Learner:
    def __init__(
        self,
        network: Network,
        config: Config,
        schedule: Schedule,
        tokens: FrozenTokens,
        hardware: Hardware,
        ranks: Ranks,
    ) -> None:
        self.network, self.config, self.schedule, self.ranks = network, config, schedule, ranks
        learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in learning if each.ndim in (2, 4)]},
            {"params": [each for each in learning if each.ndim not in (2, 4)], "weight_decay": 0.0},
        ]
        decay = config.train.weight_decay
        self.optimiser = torch.optim.AdamW(groups, weight_decay=decay, fused=True)
        at_once = hardware.batch_size(network.spec.preprocessing.size)
        count = math.ceil(schedule.batch_size // ranks.size / at_once)
        self.passes = Passes(Objective(network, config.train, tokens), count)

    def rate(self, step: int) -> float:
        factor = rate_factor(step, self.schedule.steps, self.config.train.warmup)
        return self.schedule.learning_rate * factor

    def step(self, step: int, batch: Batch) -> Tensor:
        """Returns the loss and the accuracy. Reading them would make the CPU wait for the GPU."""
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate(step)
        self.network.train()
        # Each step has its own random stream, so a checkpoint need not hold one.
        key = np.random.SeedSequence((self.config.seed, step, self.ranks.rank))
        figures = self.passes.backward(batch, int(key.generate_state(1)[0]))
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return figures

"""A batch's gradients, summed over as many passes as the device's memory demands."""

import logging
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pvit.errors import is_gpu_full
from stages.train.batches import Batch
from stages.train.objective import Objective, Piece

log = logging.getLogger(__name__)


class Passes:
    """Doubles `count` when the GPU is full. That changes the gradients by rounding alone."""

    def __init__(self, objective: Objective, count: int) -> None:
        self.objective, self.count = objective, count
        self._module: nn.Module = objective

    def distribute(self, trial: Batch) -> None:
        """Share gradients between the ranks from here on.

        A rank cannot repeat a step that the others have joined. So `count` is settled first, on a
        trial batch, with room set aside for AdamW's two moments and the exchanged gradients.
        """
        learning = [each for each in self.objective.parameters() if each.requires_grad]
        reserved = [each.new_empty(3, *each.shape) for each in learning]
        self.backward(trial, seed=0)
        del reserved
        self.objective.zero_grad()
        self._module = DistributedDataParallel(self.objective, broadcast_buffers=False)

    def backward(self, batch: Batch, seed: int) -> Tensor:
        """Compute the gradients. Returns the loss and the accuracy, still on the device."""
        rows = len(batch.labels)
        while True:
            random = torch.Generator().manual_seed(seed)
            try:
                return self._sum(list(self.objective.pieces(batch, random, min(self.count, rows))))
            except RuntimeError as error:
                distributed = self._module is not self.objective
                if not is_gpu_full(error) or self.count >= rows or distributed:
                    raise
            self.objective.zero_grad()
            self.count = min(2 * self.count, rows)
            log.info("The GPU is full, so each batch now takes %d passes.", self.count)

    def _sum(self, pieces: list[Piece]) -> Tensor:
        """Ranks exchange gradients after the last piece only."""
        module, figures = self._module, []
        unshared = module.no_sync if isinstance(module, DistributedDataParallel) else nullcontext
        for piece in pieces:
            with nullcontext() if piece is pieces[-1] else unshared():
                own = module(piece)
                own[0].backward()
            figures.append(own.detach())
        return torch.stack(figures).sum(dim=0)

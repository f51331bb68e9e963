"""The loss of PViT and ViPER."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pvit.hardware import send
from pvit.networks.network import Network
from pvit.networks.vit import ViTBody
from stages.config import Train
from stages.train.batches import Batch


class Piece(NamedTuple):
    """Some rows of a batch, with the batch's random draws."""

    rows: Batch
    keep: Tensor
    """(N, 1, 1): whether each row has its prior token."""
    order: Tensor
    shuffled: int
    """How many of the first rows are also shown shuffled."""
    weights: tuple[float, float]
    """Of one intact and of one shuffled row in the batch's loss."""


class Objective(nn.Module):
    """`CE(intact view, label) + λ · CE(shuffled view, uniform)`.

    The shuffled view is the first rows of the batch with the patches' position embeddings
    permuted (ViPER, Algorithm 1), one permutation a batch. It keeps the intact prior token.
    """

    def __init__(self, network: Network, settings: Train) -> None:
        super().__init__()
        assert isinstance(network.body, ViTBody)
        self.network, self.body, self.settings = network, network.body, settings

    def pieces(self, batch: Batch, random: torch.Generator, count: int) -> Iterator[Piece]:
        """`count` parts whose losses add up to the batch's, so that each can pass by itself."""
        settings, rows = self.settings, len(batch.labels)
        shuffled = math.ceil(rows * settings.viper_share) if settings.viper_weight else 0
        order = torch.randperm(self.body.vit.patch_embed.num_patches, generator=random)
        keep = torch.rand(rows, 1, 1, generator=random) >= settings.prior_dropout
        order, keep = send(order, batch.labels.device), send(keep, batch.labels.device)
        weights = 1 / rows, settings.viper_weight / max(shuffled, 1)
        for start in range(count):
            own = Batch(*(column[start::count] for column in batch))
            yield Piece(own, keep[start::count], order, len(range(start, shuffled, count)), weights)

    def forward(self, piece: Piece) -> Tensor:
        """Its part of the loss, and of the share of intact rows that are classified correctly."""
        network, body = self.network, self.body
        (images, labels, prior_logits), keep, order, shuffled, (intact, viper) = piece
        pixels = network.normalise(images)
        with network.autocast():
            tokens = body.embed(pixels)
            if shuffled:
                tokens = torch.cat([tokens, body.embed(pixels[:shuffled], order)])
            if (token := body.prior_token(prior_logits)) is not None:
                token = token * keep
                token = torch.cat([token, token[:shuffled]])
            features = body.finish(tokens, token)
        logits, others = network.outputs(features).logits.split([len(labels), shuffled])
        loss = intact * F.cross_entropy(logits, labels, reduction="sum")
        loss = loss - viper * others.log_softmax(dim=1).mean(dim=1).sum()
        return torch.stack([loss, intact * (logits.argmax(dim=1) == labels).sum()])

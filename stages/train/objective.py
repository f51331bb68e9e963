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
from stages.train.tokens import FrozenTokens


class Piece(NamedTuple):
    """Some rows of a batch, with the batch's random draws."""

    rows: Batch
    keep: Tensor
    """(N, 1, 1): whether each row has its prior token."""
    order: Tensor
    seen: Tensor | None
    """The tokens that the trained blocks see, if not all."""
    shuffled: int
    """How many of the first rows are also shown shuffled."""
    weights: tuple[float, float]
    """Of one intact and of one shuffled row in the batch's loss."""


class Objective(nn.Module):
    """`CE(intact view, label) + λ · CE(shuffled view, uniform)`.

    The shuffled view is the first rows of the batch with the patches' position embeddings
    permuted (ViPER, Algorithm 1), one permutation a batch. It keeps the intact prior token.
    """

    def __init__(self, network: Network, settings: Train, tokens: FrozenTokens) -> None:
        super().__init__()
        assert isinstance(network.body, ViTBody)
        self.network, self.body, self.settings = network, network.body, settings
        self.tokens = tokens

    def pieces(self, batch: Batch, random: torch.Generator, count: int) -> Iterator[Piece]:
        """`count` parts whose losses add up to the batch's, so that each can pass by itself."""
        settings, rows = self.settings, len(batch.labels)
        shuffled = math.ceil(rows * settings.viper_share) if settings.viper_weight else 0
        order = torch.randperm(self.body.vit.patch_embed.num_patches, generator=random)
        keep = torch.rand(rows, 1, 1, generator=random) >= settings.prior_dropout
        device = batch.labels.device
        seen = send(self._seen(random), device) if settings.patch_dropout else None
        order, keep = send(order, device), send(keep, device)
        weights = 1 / rows, settings.viper_weight / max(shuffled, 1)
        for start in range(count):
            own = Batch(*(column[start::count] for column in batch))
            also_shuffled = len(range(start, shuffled, count))
            yield Piece(own, keep[start::count], order, seen, also_shuffled, weights)

    def _seen(self, random: torch.Generator) -> Tensor:
        prefix, patches = self.body.vit.num_prefix_tokens, self.body.vit.patch_embed.num_patches
        count = math.ceil(patches * (1 - self.settings.patch_dropout))
        drawn = torch.randperm(patches, generator=random)[:count]
        return torch.cat([torch.arange(prefix), prefix + drawn])

    def forward(self, piece: Piece) -> Tensor:
        """Its part of the loss, and of the share of intact rows that are classified correctly."""
        network, body = self.network, self.body
        (images, labels, prior_logits, keys), keep, order, seen, shuffled, (intact, viper) = piece
        tokens = self.tokens(network, images, keys)
        if shuffled:
            tokens = torch.cat([tokens, self.tokens.compute(network, images[:shuffled], order)])
        tokens = tokens if seen is None else tokens[:, seen]
        with network.autocast():
            if (token := body.prior_token(prior_logits)) is not None:
                token = token * keep
                token = torch.cat([token, token[:shuffled]])
            features = body.finish(tokens.float(), token, self.tokens.blocks)
        logits, others = network.outputs(features).logits.split([len(labels), shuffled])
        loss = intact * F.cross_entropy(logits, labels, reduction="sum")
        loss = loss - viper * others.log_softmax(dim=1).mean(dim=1).sum()
        return torch.stack([loss, intact * (logits.argmax(dim=1) == labels).sum()])

"""The loss of PViT and ViPER."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pvit.networks.network import Network
from pvit.networks.vit import ViTBody
from stages.config import Train
from stages.training.batches import Batch


class Objective(nn.Module):
    """`CE(intact view, label) + λ · CE(shuffled view, uniform)`.

    The shuffled view is the first rows of the batch with the patches' position embeddings
    permuted (ViPER, Algorithm 1), one permutation a batch. It keeps the intact prior token.
    """

    def __init__(self, network: Network, settings: Train) -> None:
        super().__init__()
        assert isinstance(network.body, ViTBody)
        self.network, self.body, self.settings = network, network.body, settings

    def forward(self, batch: Batch, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """The loss, and the share of the intact rows that are classified rightly."""
        network, body, settings = self.network, self.body, self.settings
        pixels, rows = network.normalise(batch.images), len(batch.labels)
        shuffled = math.ceil(rows * settings.viper_share) if settings.viper_weight else 0
        order = torch.randperm(body.vit.patch_embed.num_patches, generator=random)
        keep = torch.rand(rows, 1, 1, generator=random) >= settings.prior_dropout
        with network.autocast():
            tokens = body.embed(pixels)
            if shuffled:
                tokens = torch.cat([tokens, body.embed(pixels[:shuffled], order.to(pixels.device))])
            if (token := body.prior_token(batch.prior_logits)) is not None:
                token = token * keep.to(token.device)
                token = torch.cat([token, token[:shuffled]])
            features = body.finish(tokens, token)
        logits = network.outputs(features).logits
        loss = F.cross_entropy(logits[:rows], batch.labels)
        if shuffled:
            loss = loss - settings.viper_weight * logits[rows:].log_softmax(dim=1).mean()
        return loss, (logits[:rows].argmax(dim=1) == batch.labels).float().mean()

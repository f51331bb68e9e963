"""Keep what the frozen blocks give for an image, since it is the same in every epoch and fold."""

import torch
from torch import Tensor

from pvit.networks.network import Network
from pvit.networks.vit import ViTBody

MAX_BYTES = 2**29


class FrozenTokens:
    """The tokens that enter the first trained block. Once it is full, others are computed anew."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._kept: dict[int, Tensor] = {}

    def __call__(self, network: Network, images: Tensor, keys: Tensor) -> Tensor:
        """(N, T, D) for these images. `keys` (N,), on the CPU, tell one image from another."""
        if not self.blocks:  # The embedding is then trained too.
            return self.compute(network, images)
        names = keys.tolist()
        new = [row for row, name in enumerate(names) if name not in self._kept]
        found = {name: self._kept.get(name) for name in names}
        if new:
            own = images if len(new) == len(names) else torch.stack([images[row] for row in new])
            for row, tokens in zip(new, self.compute(network, own), strict=True):
                found[names[row]] = tokens
                if len(self._kept) * tokens.nbytes < MAX_BYTES:
                    self._kept[names[row]] = tokens.clone()
        return torch.stack([tokens for name in names if (tokens := found[name]) is not None])

    def compute(self, network: Network, images: Tensor, order: Tensor | None = None) -> Tensor:
        """With `order`, the patches' position embeddings are permuted."""
        body = network.body
        assert isinstance(body, ViTBody)
        with network.autocast():
            tokens = body.advance(body.embed(network.normalise(images), order), 0, self.blocks)
        return tokens.to(network.precision) if self.blocks else tokens

"""Several networks on one batch of images, doing once what they have in common."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from pvit.networks.network import Network
from pvit.networks.vit import ViTBody
from pvit.outputs import Outputs
from pvit.preprocessing import Preprocessing

Step = Callable[..., Tensor]
"""From a batch of images or tokens, and for PViT its prior's logits, to tokens or features."""


class NetworkGroup(nn.Module):
    """Runs each prior before the networks that read its logits.

    ViTs whose lower blocks hold the same weights, as PViT's frozen ones hold its prior's, run
    those blocks once. All but the heads is done in `steps`, which a back end may replace.
    """

    def __init__(self, networks: Mapping[str, Network]) -> None:
        super().__init__()
        self.networks = dict(sorted(networks.items(), key=lambda item: bool(item[1].spec.prior)))
        self.members = nn.ModuleList(self.networks.values())
        self.preprocessings = list(
            dict.fromkeys(network.spec.preprocessing for network in self.networks.values())
        )
        self.shared: dict[str, tuple[str, int]] = {}
        """For each network that shares: the first network with these blocks, and their number."""
        names = list(self.networks)
        for index, name in enumerate(names):
            for other in names[index + 1 :]:
                blocks = _common_blocks(self.networks[name], self.networks[other])
                if blocks and self.shared.setdefault(name, (name, blocks))[1] == blocks:
                    self.shared.setdefault(other, self.shared[name])
        self.steps: dict[tuple[str, str], Step] = {}
        for name, network in self.networks.items():
            if name in self.shared:
                owner, blocks = self.shared[name]
                self.steps[owner, "tokens"] = partial(_lower, self.networks[owner], blocks)
                self.steps[name, "features"] = partial(_upper, network, blocks)
            else:
                self.steps[name, "features"] = network.features

    def forward(
        self, images: Mapping[Preprocessing, Tensor], prior_logits: Tensor | None = None
    ) -> dict[str, Outputs]:
        """`prior_logits` serve the networks whose prior is not in the group."""
        results: dict[str, Outputs] = {}
        lower: dict[str, Tensor] = {}
        for name, network in self.networks.items():
            prior, batch = network.spec.prior, images[network.spec.preprocessing]
            logits = results[prior].logits if prior in results else prior_logits if prior else None
            if name in self.shared:
                if (owner := self.shared[name][0]) not in lower:
                    lower[owner] = self.steps[owner, "tokens"](batch)
                batch = lower[owner]
            inputs = (batch, logits) if network.spec.token and logits is not None else (batch,)
            results[name] = network.outputs(self.steps[name, "features"](*inputs), logits)
        return results


def _lower(network: Network, blocks: int, images: Tensor) -> Tensor:
    body = network.body
    assert isinstance(body, ViTBody)
    with network.autocast():
        return body.advance(body.embed(network.normalise(images)), 0, blocks)


def _upper(network: Network, blocks: int, tokens: Tensor, logits: Tensor | None = None) -> Tensor:
    body = network.body
    assert isinstance(body, ViTBody)
    with network.autocast():
        return body.finish(tokens, body.prior_token(logits), start=blocks)


def _common_blocks(first: Network, second: Network) -> int:
    if not (isinstance(first.body, ViTBody) and isinstance(second.body, ViTBody)):
        return 0
    alike = all(
        getattr(first.spec, part) == getattr(second.spec, part)
        for part in ("architecture", "arguments", "preprocessing")
    )
    return first.body.common_blocks(second.body) if alike else 0

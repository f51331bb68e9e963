"""The network that training starts from."""

import logging
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch

from pvit.errors import PvitError
from pvit.fitting.heads import Sample, fit_head
from pvit.hardware import Hardware
from pvit.networks.architectures import build
from pvit.networks.network import Network
from pvit.networks.priors import load_prior
from pvit.networks.source import DEFAULT_PRIOR
from pvit.networks.spec import NetworkSpec, PriorToken
from pvit.networks.vit import ViTBody
from pvit.outputs import Head
from pvit.preprocessing import Preprocessing
from stages.common.catalog import Catalog, fitted_frame
from stages.config import Config
from stages.train.batches import Batch, Batches
from stages.train.tokens import FrozenTokens

log = logging.getLogger(__name__)

PAPER_IMAGE_SIZE = 224
HEAD_ROWS = 1024


class Start:
    """The trunk, from which the network `name` is made for each fold and for the real run."""

    def __init__(self, catalog: Catalog, name: str, hardware: Hardware) -> None:
        self.catalog, self.name, self.hardware = catalog, name, hardware
        config = catalog.config
        # In the prior's order, since the guided detectors compare the two networks' logits.
        self.classes = catalog.manifest(catalog.guide).spec.classes
        torch.manual_seed(config.seed)
        self.trunk, self.prior = _trunk(catalog)
        """`prior` names the trunk, if it is one of the priors."""
        self.trunk.set_frame(fitted_frame(config, catalog.guide))
        self.trunk.place(hardware)
        self.at_once = hardware.batch_size(self.trunk.spec.preprocessing.size)
        self._tokens = FrozenTokens(0)

    def batches(self, split: str) -> Batches:
        catalog, workers = self.catalog, self.catalog.config.runtime.workers
        data, store = catalog.split(split), catalog.store(catalog.guide, split)
        return Batches(data, store, self.trunk.spec.preprocessing, self.hardware.device, workers)

    def head(self) -> Head:
        """For all the classes. The gradients of a random one would damage pretrained features."""
        count, own = len(self.classes), self.trunk.spec.classes
        if self.catalog.config.train.trunk == "scratch":
            weight = torch.empty(count, self.trunk.spec.width)
            return Head(torch.nn.init.trunc_normal_(weight, std=0.02), torch.zeros(count))
        if self.prior and set(self.classes) <= set(own):
            return self.trunk.head.take([own.index(name) for name in self.classes])
        rows = max(HEAD_ROWS, 20 * count)
        train, val = (
            self.sample(self.batches(split).first(number, self.at_once))
            for split, number in (("train", rows), ("val", rows // 4))
        )
        return fit_head(train, val, count)

    @torch.no_grad()
    def sample(self, batches: Iterable[Batch]) -> Sample:
        parts = [
            (self.trunk(batch.images).features.cpu().numpy(), batch.labels.cpu().numpy())
            for batch in batches
        ]
        return Sample(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def tokens(self, frozen: float) -> FrozenTokens:
        """The cache for this share of frozen blocks. Only the last one is kept."""
        assert isinstance(self.trunk.body, ViTBody)
        scratch = self.catalog.config.train.trunk == "scratch"
        blocks = 0 if scratch else int(frozen * len(self.trunk.body.vit.blocks))
        if blocks != self._tokens.blocks:
            self._tokens = FrozenTokens(blocks)
        return self._tokens

    def network(self, head: Head, classes: list[str], frozen: int) -> Network:
        """PViT or a plain ViT on a copy of the trunk, with its first `frozen` blocks fixed."""
        config, settings = self.catalog.config, self.catalog.config.train
        with_token = self.name == "pvit" and settings.prior_token
        spec = self.trunk.spec.model_copy(
            update={
                "classes": classes,
                "prior": self.catalog.guide if self.name == "pvit" else None,
                "token": PriorToken(alpha=settings.alpha, block=frozen) if with_token else None,
            }
        )
        assert isinstance(self.trunk.body, ViTBody)
        torch.manual_seed(config.seed)
        network = Network(spec, deepcopy(self.trunk.body.vit))
        scale = 1 if settings.trunk == "scratch" else settings.logit_scale
        weight, bias = (scale * part for part in head)
        network.set_head(Head(weight, bias + settings.logit_offset), classes)
        assert isinstance(network.body, ViTBody)
        network.body.lower(frozen).requires_grad_(frozen == 0)
        return network.place(self.hardware)


def _trunk(catalog: Catalog) -> tuple[Network, str | None]:
    """A plain ViT, and its name if it is one of the priors."""
    config, source = catalog.config, catalog.config.train.trunk
    if source == "scratch":
        return _from_scratch(config), None
    if name := catalog.trunk:
        if catalog.manifest(name).spec.library == "timm":
            prior = catalog.network(name)
            if isinstance(prior.body, ViTBody):
                return prior, name
        log.info("%s is no plain timm ViT, so the trunk starts from DINOv2-S.", name)
        source = DEFAULT_PRIOR
    trunk = load_prior(source, size=config.image_size) if source.startswith("timm/") else None
    if trunk is None or not isinstance(trunk.body, ViTBody):
        raise PvitError(
            "train.trunk must be prior, a prior's name, scratch or a plain timm ViT, not "
            f"{source!r}."
        )
    return trunk, None


def _from_scratch(config: Config) -> Network:
    shape, size = config.train.scratch, config.image_size or PAPER_IMAGE_SIZE
    if size % shape.patch_size:
        raise PvitError(
            f"image_size {size} is no multiple of train.scratch.patch_size {shape.patch_size}."
        )
    half = (0.5, 0.5, 0.5)
    spec = NetworkSpec(
        library="scratch",
        architecture="vit",
        arguments=shape.model_dump(),
        preprocessing=Preprocessing(
            size=size, resize=size, interpolation="bicubic", mean=half, std=half
        ),
        width=shape.width,
    )
    return Network(spec, build(spec))

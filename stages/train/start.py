"""The network that training starts from."""

import logging
from collections.abc import Callable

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
from stages.train.batches import Batches

log = logging.getLogger(__name__)

PAPER_IMAGE_SIZE = 224
HEAD_ROWS = 1024


def starting_network(
    catalog: Catalog, name: str, hardware: Hardware, batches: Callable[[str, Network], Batches]
) -> Network:
    """PViT or a plain ViT on its trunk, with a head, and with its frozen part marked."""
    config, settings = catalog.config, catalog.config.train
    # In the prior's order, since the guided detectors compare the two networks' logits.
    classes = catalog.manifest(config.guide).spec.classes
    torch.manual_seed(config.seed)
    trunk, head = _trunk(catalog)
    trunk.set_frame(fitted_frame(config, config.guide))
    assert isinstance(trunk.body, ViTBody)
    scratch = settings.trunk == "scratch"
    if scratch:
        weight = torch.nn.init.trunc_normal_(torch.empty(len(classes), trunk.spec.width), std=0.02)
        head = Head(weight, torch.zeros(len(classes)))
    head = head or _fit_on_sample(trunk.place(hardware), batches, settings.batch_size, len(classes))
    frozen = 0 if scratch else int(settings.frozen * len(trunk.body.vit.blocks))
    with_token = name == "pvit" and settings.prior_token
    spec = trunk.spec.model_copy(
        update={
            "classes": classes,
            "prior": config.guide if name == "pvit" else None,
            "token": PriorToken(alpha=settings.alpha, block=frozen) if with_token else None,
        }
    )
    network = Network(spec, trunk.body.vit)
    network.set_head(Head(head.weight, head.bias + settings.logit_offset), classes)
    assert isinstance(network.body, ViTBody)
    network.body.lower(frozen).requires_grad_(frozen == 0)
    return network.place(hardware)


def _trunk(catalog: Catalog) -> tuple[Network, Head | None]:
    """A plain ViT, and its head for the user's classes if it has one."""
    config, source = catalog.config, catalog.config.train.trunk
    if source == "scratch":
        return _from_scratch(config), None
    if source == "prior":
        if catalog.manifest(config.guide).spec.library == "timm":
            prior = catalog.network(config.guide)
            if isinstance(prior.body, ViTBody):
                return prior, prior.head
        log.info("%s is no plain timm ViT, so the trunk starts from DINOv2-S.", config.guide)
        source = DEFAULT_PRIOR
    trunk = load_prior(source, size=config.image_size) if source.startswith("timm/") else None
    if trunk is None or not isinstance(trunk.body, ViTBody):
        raise PvitError(f"train.trunk must be prior, scratch or a plain timm ViT, not {source!r}.")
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


@torch.no_grad()
def _fit_on_sample(
    trunk: Network, batches: Callable[[str, Network], Batches], size: int, classes: int
) -> Head:
    """Fit the head first, since the gradients of a random one would damage pretrained features."""

    def sample(split: str, count: int) -> Sample:
        parts = [
            (trunk(batch.images).features.cpu().numpy(), batch.labels.cpu().numpy())
            for batch in batches(split, trunk).first(count, size)
        ]
        return Sample(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    rows = max(HEAD_ROWS, 20 * classes)
    return fit_head(sample("train", rows), sample("val", rows // 4), classes)

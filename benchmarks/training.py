"""One epoch of the `paper` PViT, against the same network trained the paper's way."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from benchmarks.harness import Comparison, Options, in_turns, write_photos, write_weights
from stages import pack, params, priors
from stages.common.catalog import Catalog
from stages.common.ranks import Ranks
from stages.train.loop import train
from stages.train.schedule import LIGHT
from stages.train.start import Start

CLASSES = 4


class PlainPViT(nn.Module):
    """float32, with explicit attention matrices, and every token through every block."""

    def __init__(self) -> None:
        super().__init__()
        self.vit = VisionTransformer(embed_dim=384, num_heads=6, mlp_ratio=2, num_classes=CLASSES)
        self.projection = nn.Linear(CLASSES, 384, bias=False)
        for block in self.vit.blocks:
            block.attn.fused_attn = False

    def forward(self, pixels: Tensor, prior_logits: Tensor) -> Tensor:
        token = 0.1 * self.projection(prior_logits.softmax(dim=1))[:, None]
        tokens = torch.cat([self.vit._pos_embed(self.vit.patch_embed(pixels)), token], dim=1)
        return self.vit.forward_head(self.vit.norm(self.vit.blocks(tokens)))


def run(options: Options) -> Iterator[Comparison]:
    work, theirs, ours = epochs(options)
    live, cached, mine = in_turns(
        options.repeats, partial(theirs, False), partial(theirs, True), ours
    )
    yield f"{work}: the prior run at each step", live, mine
    yield f"{work}: given cached logits", cached, mine


def epochs(options: Options) -> tuple[str, Callable[[bool], None], Callable[[], None]]:
    """The size of the work; the paper's epoch, with cached logits or without; and ours."""
    device = options.hardware.device
    batch = 32 if device.type == "cpu" else 256
    rows = options.count(2) * batch
    photos = write_photos(options.folder / "photos", rows + 4, (500, 375), CLASSES)
    weights = write_weights(options.folder, "test_vit", num_classes=0, img_size=32)
    settings = {
        "data": {
            "id": {"train": str(photos), "test": str(photos)},
            "val_share": 2 / (rows + 4),
            "calibration_share": 2 / (rows + 4),
        },
        "priors": {"prior": {"model": "timm/test_vit", "weights": str(weights), "size": 32}},
        "train": {"epochs": 1, "batch_size": batch},
        "bundle": {"false_alarm_rate": 0.5},
        "runtime": options.runtime,
    }
    config = params.validate(params.merge(params.read_recipe("paper")[0], settings), options.folder)
    pack.run(config)
    priors.run(config)
    prior = timm.create_model("vit_base_patch16_224", num_classes=CLASSES).eval().to(device)

    def theirs(cached: bool) -> None:
        model = PlainPViT().to(device)
        optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-3)
        data = Subset(ImageFolder(photos, timm.data.create_transform(224)), range(rows))
        stored = torch.zeros(batch, CLASSES, device=device)
        for images, labels in DataLoader(data, batch, True, num_workers=torch.get_num_threads()):
            images = images.to(device)
            with torch.no_grad():
                logits = stored if cached else prior(images)
            nn.functional.cross_entropy(model(images, logits), labels.to(device)).backward()
            optimiser.step()
            optimiser.zero_grad()

    def ours() -> None:
        checkpoint = Path(tempfile.mkdtemp(dir=options.folder)) / "checkpoint"
        train(Start(Catalog(config), "pvit", options.hardware), LIGHT, Ranks(), checkpoint)

    return f"{rows} images in batches of {batch}", theirs, ours

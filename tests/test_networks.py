import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from pvit.errors import PvitError
from pvit.hardware import Hardware
from pvit.networks.architectures import NoRandomInit, build
from pvit.networks.batches import run_batch
from pvit.networks.folding import fold_batch_norms
from pvit.networks.group import NetworkGroup
from pvit.networks.network import Network
from pvit.networks.spec import NetworkSpec, PriorToken
from pvit.networks.vit import ViTBody
from pvit.outputs import Head
from pvit.preprocessing import Preprocessing

STYLE = Preprocessing(
    size=16, resize=16, interpolation="bicubic", mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4)
)
SHAPE = {"patch_size": 4, "width": 24, "depth": 4, "heads": 2, "mlp_width": 48}


def small_vit(**options):
    torch.manual_seed(0)
    model = VisionTransformer(16, 4, embed_dim=24, depth=3, num_heads=2, num_classes=0, **options)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model.eval()


def prior_and_pvit():
    """A PViT that differs from its prior in the upper two blocks."""
    torch.manual_seed(0)
    spec = NetworkSpec(
        library="scratch",
        architecture="vit",
        arguments=SHAPE,
        preprocessing=STYLE,
        width=24,
        classes=list("abc"),
    )
    prior = Network(spec, build(spec))
    guided = spec.model_copy(update={"prior": "prior", "token": PriorToken(alpha=0.1, block=2)})
    pvit = Network(guided, copy.deepcopy(prior.body.vit))
    for parameter in pvit.body.vit.blocks[2:].parameters():
        parameter.data.normal_(0, 0.3)
    for network in (prior, pvit):
        network.set_head(Head(torch.randn(3, 24), torch.randn(3)), list("abc"))
    return prior, pvit, torch.randint(256, (5, 16, 16, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.5},
        {"reg_tokens": 2, "pre_norm": True, "qk_norm": True},
        {"qkv_bias": False},
    ],
)
def test_the_fast_vit_equals_timms(options):
    model, pixels = small_vit(**options), torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(ViTBody(model, None, 0)(pixels), model(pixels), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_efficientnet"])
def test_batch_norms_are_folded_into_a_copy(architecture):
    torch.manual_seed(0)
    model, pixels = timm.create_model(architecture).eval(), torch.randn(3, 3, 32, 32)
    for layer in batch_norms(model):
        for values in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
            values.uniform_(0.5, 1.5)
    expected = model(pixels)
    folded = fold_batch_norms(model, pixels[:1])
    assert not batch_norms(folded) and torch.equal(model(pixels), expected)
    torch.testing.assert_close(folded(pixels), expected, atol=1e-4, rtol=1e-4)


def batch_norms(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]


def test_a_convolution_with_a_second_reader_is_not_folded():
    class Forked(nn.Sequential):
        def forward(self, pixels):
            return self[1](made := self[0](pixels)) + made

    model = Forked(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    model[1].running_mean.fill_(1)
    assert fold_batch_norms(model, torch.randn(1, 3, 4, 4)) is model


@pytest.mark.parametrize("block", [0, 1, 2])
def test_the_prior_token_is_appended_without_a_position(block):
    model, pixels, prior = small_vit(), torch.randn(3, 3, 16, 16), torch.randn(3, 5)
    body = ViTBody(model, PriorToken(alpha=0.1, block=block), 5)
    tokens = model.blocks[:block](model._pos_embed(model.patch_embed(pixels)))
    token = 0.1 * prior.softmax(1) @ body.prior_projection.weight.T
    expected = model.norm(model.blocks[block:](torch.cat([tokens, token[:, None]], 1)))[:, 0]
    torch.testing.assert_close(body(pixels, prior), expected, atol=1e-5, rtol=1e-4)
    patches, share = body.attention(pixels, prior)
    assert patches.shape == (3, 4, 4)
    assert (share > 0).all() and (patches.sum((1, 2)) + share < 1).all()
    with pytest.raises(PvitError, match="prior's logits"):
        body(pixels)


def test_viper_permutes_the_patches_positions_in_training_only():
    body, order = ViTBody(small_vit(), None, 0), torch.arange(16).roll(3)
    table, pixels = body.vit.pos_embed, torch.randn(2, 3, 16, 16)
    shuffled = body.train().positions(order)
    assert torch.equal(shuffled[0, 0], table[0, 0])
    assert torch.equal(shuffled[0, 1:], table[0, 1:].roll(3, 0))
    assert not torch.equal(body.embed(pixels, order), body.embed(pixels))
    assert torch.equal(body.eval().embed(pixels, order), body.embed(pixels))


def test_a_group_runs_shared_blocks_once_and_changes_no_output():
    prior, pvit, images = prior_and_pvit()
    alone = pvit(images, prior(images).logits)
    calls = []
    for network in (prior, pvit):
        network.body.vit.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    together = NetworkGroup({"pvit": pvit, "prior": prior})({STYLE: images})
    assert len(calls) == 1
    torch.testing.assert_close(together["pvit"].arrays(), alone.arrays())


def test_a_group_shares_no_block_that_differs():
    prior, pvit, _ = prior_and_pvit()
    pvit.body.vit.blocks[1].mlp.fc1.bias.data += 1
    assert NetworkGroup({"pvit": pvit, "prior": prior}).shared["pvit"] == ("prior", 1)


def test_bfloat16_keeps_the_head_in_float32():
    prior, _, images = prior_and_pvit()
    exact = prior(images)
    reduced = prior.for_inference(Hardware.choose("cpu", "bfloat16"))(images)
    assert torch.equal(prior(images).features, exact.features)
    assert reduced.logits.dtype == reduced.features.dtype == torch.float32
    assert not torch.equal(reduced.features, exact.features)
    torch.testing.assert_close(reduced.features, exact.features, atol=0.1, rtol=0)


def test_a_batch_too_large_for_the_gpu_is_halved():
    prior, _, images = prior_and_pvit()
    group, expected, room = NetworkGroup({"prior": prior}), prior(images).logits, 2

    def fill_up(_, arguments):
        if len(arguments[0][STYLE]) > room:
            raise torch.OutOfMemoryError

    group.register_forward_pre_hook(fill_up)
    torch.testing.assert_close(run_batch(group, {STYLE: images})["prior"].logits, expected)
    room = 0
    with pytest.raises(PvitError, match="image_size"):
        run_batch(group, {STYLE: images})


def test_only_the_draws_of_parameters_are_skipped():
    weight, noise = nn.Parameter(torch.full((100,), 9.0)), torch.full((100,), 9.0)
    with NoRandomInit():
        timm.layers.trunc_normal_(weight)
        assert (weight == 9).all() and noise.normal_().max() < 9
        nn.init.trunc_normal_(weight, mean=5, a=4, b=6)  # It redraws until all are in range.


def test_a_saved_network_loads_whole_or_not_at_all(tmp_path):
    _, pvit, images = prior_and_pvit()
    pvit.save(tmp_path, "inputs")
    prior = torch.randn(5, 3)
    assert torch.equal(Network.load(tmp_path, "")(images, prior).logits, pvit(images, prior).logits)
    weights = tmp_path / "weights.safetensors"
    assert weights.stat().st_mode == (tmp_path / "manifest.json").stat().st_mode
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(PvitError, match=r"damaged\. Mend it"):
        Network.load(tmp_path, "Mend it.")


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [("hf-hub:someone/model", {}), ("resnet18", {"checkpoint_path": "x.pt"})],
)
def test_a_spec_can_name_no_file_or_hub(architecture, arguments):
    spec = NetworkSpec(
        library="timm", architecture=architecture, arguments=arguments, preprocessing=STYLE
    )
    with pytest.raises(PvitError, match=r"no model|unknown arguments"):
        build(spec)


@pytest.mark.parametrize("size", [(100, 75), (61, 133), (40, 40)])
@pytest.mark.parametrize("mode", ["center", "squash"])
def test_preprocessing_equals_timms(size, mode):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    theirs = timm.data.create_transform(
        32, interpolation="bicubic", crop_pct=0.875, crop_mode=mode, normalize=False
    )
    ours = STYLE.model_copy(update={"size": 32, "resize": 36, "squash": mode == "squash"})
    assert np.abs(ours(image) - theirs(image).permute(1, 2, 0).int().numpy()).max() <= 1


def test_padding_centres_the_whole_image_on_grey():
    expected = np.full((16, 16, 3), 128)
    expected[4:12] = (9, 8, 7)
    assert (STYLE.framed("pad")(Image.new("RGB", (64, 32), (9, 8, 7))) == expected).all()


@pytest.mark.parametrize("size", [(1, 1), (10_000, 3), (3, 10_000)])
def test_preprocessing_takes_any_shape(size):
    padded = STYLE.framed("pad")(Image.new("RGB", size, (9, 8, 7)))
    assert padded[7, 7].tolist() == [9, 8, 7]
    assert (STYLE(Image.new("RGB", size, (9, 8, 7))) == np.full((16, 16, 3), (9, 8, 7))).all()


def test_a_device_that_is_absent_is_named():
    with pytest.raises(PvitError, match="cuda:99"):
        Hardware.choose("cuda:99")


@pytest.mark.parametrize(("device", "standard"), [("cpu", False), ("mps", True)])
def test_mps_gets_no_channels_last_tensors(device, standard, monkeypatch):
    monkeypatch.setattr(Network, "device", torch.device(device))
    prior, _, images = prior_and_pvit()
    fast = prior.for_inference(Hardware.choose("cpu", "float32"))
    assert fast.normalise(images).is_contiguous() == standard
    assert fast.body.vit.patch_embed.proj.weight.is_contiguous() == standard


def test_float32_on_cuda_turns_tf32_off_only_while_a_network_runs(monkeypatch):
    monkeypatch.setattr(Network, "device", torch.device("cuda"))
    convolutions, (prior, _, images) = torch.backends.cudnn.conv, prior_and_pvit()
    both_inside, seen = Barrier(2, timeout=60), []

    def look(*_):
        both_inside.wait()
        seen.append(convolutions.fp32_precision)

    prior.body.vit.patch_embed.register_forward_hook(look)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(prior, [images, images]))
    assert seen == ["ieee", "ieee"]
    assert convolutions.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32

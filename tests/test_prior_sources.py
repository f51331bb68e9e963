"""Each source of priors gives its library's own logits, and is rebuilt offline."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from pvit.errors import PvitError
from pvit.fitting.features import load_priors
from pvit.networks import architectures
from pvit.networks.factories import import_factory
from pvit.networks.network import Network
from pvit.networks.priors import load_prior

FACTORY = """
import torch
from torch import nn

def plain():
    torch.manual_seed(1)
    body = [nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    model = nn.Sequential(*body, nn.Linear(16, 3))
    model.classes = ["z", "y", "x"]
    return model

def probabilities():
    return nn.Sequential(plain(), nn.Softmax(dim=1))
"""


@pytest.fixture(scope="module")
def photo():
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("flower.jpg"))


@torch.no_grad()
def check(network, expected, photo, tmp_path, factories=None):
    images = torch.tensor(network.spec.preprocessing(photo))[None]
    logits = network(images).logits
    torch.testing.assert_close(logits, expected, atol=0.02 * float(expected.std()), rtol=0)
    network.save(tmp_path / "saved", "inputs")
    assert torch.equal(Network.load(tmp_path / "saved", "", factories)(images).logits, logits)


def timm_logits(model, photo, **changes):
    settings = timm.data.resolve_model_data_config(model) | changes
    return model.eval()(timm.data.create_transform(**settings)(photo)[None]).detach()


def test_a_published_timm_model_keeps_its_head_and_wordnet_ids(photo, tmp_path):
    network = load_prior("timm/resnet18.a1_in1k")
    assert network.spec.classes[985] == "n11939491"  # daisy
    check(network, timm_logits(timm.create_model("resnet18.a1_in1k", True), photo), photo, tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deit_tiny_distilled_patch16_224", {"img_size": 32}),  # two heads
        ("mobilenetv3_small_050", {}),  # the head is wider than num_features
        ("dla46_c", {}),  # the head is a convolution
    ],
)
def test_own_weights_for_a_timm_architecture(name, options, photo, tmp_path):
    model = timm.create_model(name, num_classes=7, **options)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "own.pth")
    network = load_prior(f"timm/{name}", tmp_path / "own.pth", size=32)
    assert network.spec.classes == [""] * 7
    check(network, timm_logits(model, photo, input_size=(3, 32, 32)), photo, tmp_path)


@pytest.mark.parametrize(("key", "prefix"), [("model_state_dict", ""), ("state_dict", "model.")])
def test_a_torchvision_checkpoint_as_training_loops_save_it(key, prefix, tmp_path):
    model = torchvision.models.regnet_y_400mf(num_classes=3)
    state = {prefix + name: value for name, value in model.state_dict().items()}
    torch.save({"epoch": 3, key: state}, tmp_path / "own.pt")
    network = load_prior("torchvision/regnet_y_400mf", tmp_path / "own.pt", size=32)
    assert torch.equal(network.head.weight, model.fc.weight)


def test_torchvision_weights_by_name(photo, tmp_path, monkeypatch):
    weights = torchvision.models.ShuffleNet_V2_X1_5_Weights.IMAGENET1K_V1
    model = torchvision.models.shufflenet_v2_x1_5().eval()
    asked = []
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url",
        lambda url, **_: asked.append(url) or model.state_dict(),
    )
    network = load_prior("torchvision/shufflenet_v2_x1_5.IMAGENET1K_V1")
    assert asked == [weights.url]
    assert (network.spec.preprocessing.resize, network.spec.classes[0]) == (232, "n01440764")
    check(network, model(weights.transforms()(photo)[None]).detach(), photo, tmp_path)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_transformers_classifier(kind, photo, tmp_path):
    import transformers as hf

    labels = {"id2label": dict(enumerate(["pear", "apple", "fig"]))}
    if kind == "vit":
        shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **shape, **labels))
        processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **labels)
        model = hf.ResNetForImageClassification(config)
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 224}, crop_pct=0.875)
    model.eval().save_pretrained(tmp_path / "own")
    processor.save_pretrained(tmp_path / "own")
    network = load_prior(f"transformers/{tmp_path / 'own'}")
    assert network.spec.classes == ["pear", "apple", "fig"]
    check(network, model(**processor(photo, return_tensors="pt")).logits.detach(), photo, tmp_path)
    smaller = load_prior(f"transformers/{tmp_path / 'own'}", size=16)
    assert smaller(torch.zeros(1, 16, 16, 3, dtype=torch.uint8)).logits.shape == (1, 3)


def test_a_factory_is_run_only_when_it_is_passed(photo, tmp_path):
    (tmp_path / "own.py").write_text(FACTORY)
    name = f"{tmp_path / 'own.py'}:plain"
    network = load_prior(f"factory/{name}", size=16, crop=1, mean=(0, 0, 0), std=(1, 1, 1))
    assert network.spec.classes == ["z", "y", "x"]
    pixels = torch.tensor(np.moveaxis(network.spec.preprocessing(photo), 2, 0))[None] / 255
    factories = dict([import_factory(name)])
    check(network, factories[name]()(pixels).detach(), photo, tmp_path, factories)
    with pytest.raises(PvitError, match="only if you pass it"):
        Network.load(tmp_path / "saved", "")
    with pytest.raises(PvitError, match="followed by Softmax"):
        load_prior(f"factory/{tmp_path / 'own.py'}:probabilities", size=16)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("timm/resnet18.a1_in1", "did you mean 'resnet18.a1_in1k'"),
        ("torchvision/resnet81", "did you mean 'resnet18'"),
        ("torchvision/resnet18.V9", "IMAGENET1K_V1"),
        ("keras/resnet", "must start with"),
        ("factory/absent.py:make", "cannot be imported"),
    ],
)
def test_a_bad_name_is_explained(model, message):
    with pytest.raises(PvitError, match=message):
        load_prior(model)


def test_wrong_weights_are_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "pickled.pt")
    with pytest.raises(PvitError, match="no plain state dict"):
        load_prior("timm/test_resnet", tmp_path / "pickled.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    with pytest.raises(PvitError, match=r"other\.pt"):
        load_prior("timm/test_resnet", tmp_path / "other.pt")


def test_a_deprecated_timm_name_has_the_current_ones_preprocessing(tmp_path):
    torch.save(timm.create_model("tf_efficientnetv2_s", num_classes=2).state_dict(), tmp_path / "w")
    style = load_prior("timm/tf_efficientnetv2_s_in21ft1k", tmp_path / "w").spec.preprocessing
    assert (style.size, style.mean) == (300, (0.5, 0.5, 0.5))


def with_live_batch_norms(model, size):
    """With their initial statistics, a deep random network gives one output for every image."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model.eval()


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("mnasnet0_5", {}, 64),
        ("googlenet", {"transform_input": True, "aux_logits": False, "init_weights": False}, 64),
        ("inception_v3", {"transform_input": True, "init_weights": False}, 107),
    ],
)
def test_own_weights_for_torchvisions_odd_models(name, options, size, photo, tmp_path):
    model = torchvision.models.get_model(name, num_classes=3, **options)
    state = model.state_dict()
    model.AuxLogits = None  # It needs 299 px.
    state |= with_live_batch_norms(model, size).state_dict()
    torch.save(state, tmp_path / "own.pt")
    network = load_prior(f"torchvision/{name}", tmp_path / "own.pt", size=size)
    style = network.spec.preprocessing
    pixels = transforms.Normalize(style.mean, style.std)(transforms.ToTensor()(style(photo).copy()))
    check(network, model(pixels[None]).detach(), photo, tmp_path)


def test_squeezenet_is_refused_for_its_last_layers(tmp_path):
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), tmp_path / "own.pt")
    with pytest.raises(PvitError, match="followed by ReLU, AdaptiveAvgPool2d"):
        load_prior("torchvision/squeezenet1_1", tmp_path / "own.pt", size=64)


def test_a_checkpoints_averaged_model_is_taken(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    model.fc.weight.data += 1
    torch.save({"model": model.state_dict(), "model_ema": averaged.state_dict()}, tmp_path / "w")
    network = load_prior("timm/test_resnet", tmp_path / "w", size=32)
    assert torch.equal(network.head.weight, averaged.module.fc.weight)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"frame": "squash"}, [transforms.Resize((112, 112))]),
        (
            {"frame": "squash", "crop": 0.875},
            [transforms.Resize((128, 128)), transforms.CenterCrop(112)],
        ),
        ({"frame": "crop", "crop": 1}, [transforms.Resize(112), transforms.CenterCrop(112)]),
    ],
)
def test_a_users_own_transform_can_be_stated(settings, steps, photo, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "w")
    network = load_prior(
        "timm/test_resnet", tmp_path / "w", 112, interpolation="bilinear", **settings
    )
    theirs = np.asarray(transforms.Compose(steps)(photo), int)
    assert np.abs(network.spec.preprocessing(photo) - theirs).max() <= 1


def test_padding_with_a_crop_is_refused():
    with pytest.raises(PvitError, match="Unset `crop`"):
        load_prior("timm/test_resnet", frame="pad", crop=0.5)


def saved_by_transformers(folder, processor, model=None):
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    model = (model or hf.ResNetForImageClassification(config)).eval()
    model.save_pretrained(folder / "own")
    processor.save_pretrained(folder / "own")
    return f"transformers/{folder / 'own'}", model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("DeiT", {}),
        ("Bit", {}),
        ("MobileNetV2", {}),
    ],
)
def test_an_image_processors_own_steps_are_followed(kind, options, photo, tmp_path):
    import transformers as hf

    processor = getattr(hf, f"{kind}ImageProcessor")(**options)
    name, model = saved_by_transformers(tmp_path, processor)
    network = load_prior(name)
    # With these sides no library has to round a crop's corner.
    photo = photo.resize((600, 300))
    theirs = processor(photo, return_tensors="pt")["pixel_values"]
    ours = network.normalise(torch.tensor(network.spec.preprocessing(photo))[None])
    assert (ours - theirs).abs().mean() < 0.05 * theirs.std()
    check(network, model(ours).logits.detach(), photo, tmp_path)


def test_an_image_processor_that_is_misread_is_refused(tmp_path):
    import transformers as hf

    name, _ = saved_by_transformers(tmp_path, hf.MobileViTImageProcessor())  # It adds a border.
    with pytest.raises(PvitError, match="gives other pixels"):
        load_prior(name)
    assert load_prior(name, mean=(0, 0, 0), std=(1, 1, 1)).spec.preprocessing.size == 256


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_clip_and_siglip_take_another_size(kind, photo, tmp_path):
    import transformers as hf

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = shape | {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
    config = getattr(hf, f"{kind}Config")(vision_config=vision, num_labels=3)
    model = getattr(hf, f"{kind}ForImageClassification")(config)
    name, model = saved_by_transformers(tmp_path, getattr(hf, f"{kind}ImageProcessor")(), model)
    network = load_prior(name, size=48)
    pixels = network.normalise(torch.tensor(network.spec.preprocessing(photo))[None])
    check(network, model(pixels, interpolate_pos_encoding=True).logits.detach(), photo, tmp_path)


def test_swin_v2_reloads_as_itself_and_any_other_network_is_refused(photo, tmp_path, monkeypatch):
    import transformers as hf

    torch.manual_seed(0)
    shape = {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 8}
    config = hf.Swinv2Config(**shape, pretrained_window_sizes=[3], initializer_range=0.3)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    name, model = saved_by_transformers(
        tmp_path, processor, hf.Swinv2ForImageClassification(config)
    )
    network = load_prior(name)
    check(network, model(**processor(photo, return_tensors="pt")).logits.detach(), photo, tmp_path)

    def forgetful(spec, build=architectures.BUILDERS["transformers"]):
        arguments = spec.arguments | {"pretrained_window_sizes": [0]}
        return build(spec.model_copy(update={"arguments": arguments}))

    monkeypatch.setitem(architectures.BUILDERS, "transformers", forgetful)
    with pytest.raises(PvitError, match="cannot be rebuilt"):
        network.save(tmp_path / "again", "inputs")


def test_a_factory_saved_without_a_probe_is_told_apart_by_its_code(tmp_path):
    layers = {"a": "nn.ReLU()", "b": "nn.Tanh()"}
    for name, layer in layers.items():
        (tmp_path / f"{name}.py").write_text(FACTORY.replace("*body,", f"*body, {layer},"))
    network = load_prior(f"factory/{tmp_path}/a.py:plain", size=16)
    manifest = network.save(tmp_path / "saved", "inputs")
    manifest.model_copy(update={"probe": []}).write(tmp_path / "saved")
    factories = dict(import_factory(f"{tmp_path}/{name}.py:plain") for name in "ba")
    assert torch.equal(Network.load(tmp_path / "saved", "", factories).probe(), network.probe())


def test_fit_refuses_a_saved_classifier_of_its_classes_as_a_prior(tmp_path):
    """It has learnt the training images, so they cannot set its threshold."""
    import transformers as hf

    names = {"id2label": dict(enumerate("abc"))}
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **names)
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32})
    spec, _ = saved_by_transformers(tmp_path, processor, hf.ResNetForImageClassification(config))
    with pytest.raises(PvitError, match="Give it as `model=`"):
        load_priors(spec, None, ["a", "b", "c"])
    assert load_priors(spec, None, ["x", "y"])["own"].spec.classes == []

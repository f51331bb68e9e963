"""A result's nearest training images and its heat map."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import pvit
from pvit.bundle.explaining import Training, _nearest
from pvit.bundle.patches import PatchReader
from pvit.hardware import Hardware
from pvit.networks.network import Network
from pvit.networks.spec import NetworkSpec, PriorToken
from pvit.preprocessing import Preprocessing
from stages.common.catalog import Catalog

PREPROCESSING = Preprocessing(
    size=32, resize=32, interpolation="nearest", mean=(0.5,) * 3, std=(0.5,) * 3
)


def test_the_nearest_training_images_are_those_of_the_stored_features(bundled, loaded, images):
    catalog, name = Catalog(bundled), loaded.manifest.choice.classifier
    train, digits = (catalog.store(name, split) for split in ("train", "ood-digits"))
    query, bank = digits.column("features")[0], train.column("features")
    cosines = bank @ query / np.linalg.norm(bank, axis=1) / np.linalg.norm(query)
    rows = np.argsort(-cosines)[:4]
    paths = [Path(each) for each in train.column("paths")[rows]]
    path = str(digits.column("paths")[0])
    for result in (loaded.detect(path), loaded.scan([path])[0]):
        found = result.nearest(4, train=images / "train")
        assert [(Path(n.path), n.class_name) for n in found] == [(p, p.parent.name) for p in paths]
        assert [n.cosine for n in found] == pytest.approx(cosines[rows], abs=1e-4)
    names = [f"{path.parent.name}/{path.name}" for path in paths[:3]]
    pixels = np.asarray(Image.open(path))
    assert [n.path for n in loaded.detect(pixels).nearest(image=pixels)] == names


def test_a_search_in_blocks_equals_one_over_all_rows():
    bank, queries = torch.randn(23, 5, generator=torch.manual_seed(0)).split([20, 3])
    whole, blocks = (
        _nearest(queries, Training(bank.split(size), None, None), 3) for size in (20, 2)
    )
    torch.testing.assert_close(blocks, whole)


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    """A bundle of a small CNN that has seen only grey images, and their folder."""
    folder, random = tmp_path_factory.mktemp("grey"), np.random.default_rng(0)
    for number in range(160):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        pixels = random.normal(60 + 130 * (number % 2), 12, (32, 32)).astype(np.uint8)
        Image.fromarray(pixels).save(folder / str(number % 2) / f"{number}.png")
    torch.manual_seed(0)
    weights = tmp_path_factory.mktemp("weights") / "cnn.pt"
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), weights)
    prior = f"timm/test_resnet@{weights}"
    options = {"image_size": 128, "detector": "knn", "device": "cpu", "precision": "float32"}
    return pvit.fit(folder, priors=prior, **options), folder


@pytest.mark.parametrize("corner", [(0, 3), (3, 0)])
def test_the_heat_lies_on_what_is_new(grey, corner):
    bundle, folder = grey
    pixels = np.array(Image.open(folder / "0/0.png").convert("RGB").resize((64, 32)))
    pixels[8 * corner[0] :, 16 * corner[1] :][:8, :16] = (255, 0, 0)
    for train in (folder, None):
        with torch.inference_mode():
            found = bundle.detect(pixels).heat_map(train, image=pixels)
        assert found.from_images == bool(train)
        assert np.unravel_index(found.values.argmax(), (4, 4)) == corner
        assert found.picture.size == (128, 64)
        red, _, blue = np.asarray(found.picture, int)[16 * corner[0] + 8, 32 * corner[1] + 16]
        assert red > blue + 100


def test_a_training_image_has_no_heat(loaded, images):
    path = images / "train" / loaded.known_rows.names[0]
    values = loaded.detect(path).heat_map(images / "train").values
    assert values.shape == (2, 2)
    assert values == pytest.approx(0, abs=1e-5)


def vit(**options):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=0, **shape | options)


def network(model, token=None):
    spec = {"library": "timm", "architecture": "any", "width": 16, "classes": ["a", "b"]}
    return Network(NetworkSpec(preprocessing=PREPROCESSING, token=token, **spec), model)


def channels_last_model():
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "window_size": 2}
    return timm.models.SwinTransformer(num_classes=0, depths=(1,), num_heads=(2,), **shape)


@pytest.mark.parametrize(
    ("build", "token"),
    [
        (vit, None),
        (vit, PriorToken(alpha=1, block=0)),
        (lambda: vit(reg_tokens=4), None),
        (lambda: vit(global_pool="map", class_token=False), None),
        (channels_last_model, None),
        (lambda: nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ELU(True), nn.AvgPool2d(4)), None),
    ],
)
def test_patches_keep_their_places_in_every_kind_of_network(build, token):
    torch.manual_seed(0)
    prior = network(vit()) if token else None
    reader = PatchReader(network(build(), token), prior, Hardware.choose("cpu", "float32"))
    plain = np.full((32, 32, 3), 220, np.uint8)
    marked = plain.copy()
    marked[8:16, 24:] = (255, 0, 0)
    (target, before), (_, after) = (reader.read({PREPROCESSING: each}) for each in (plain, marked))
    assert before.shape[:2] == (4, 4)
    assert divmod(int((after - before).norm(dim=2).argmax()), 4) == (1, 3)
    assert divmod(int(reader.pull({PREPROCESSING: marked}, target).argmax()), 4) == (1, 3)


def test_a_network_without_patches_gives_only_features():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16))
    reader = PatchReader(network(model), None, Hardware.choose("cpu", "float32"))
    features, patches = reader.read({PREPROCESSING: np.zeros((32, 32, 3), np.uint8)})
    assert (features.shape, patches) == ((16,), None)


def test_a_result_stays_plain_data(loaded, images):
    result = loaded.detect(images / "noise" / "0.png")
    assert vars(result) == dataclasses.asdict(result)
    data = pickle.dumps(result)
    assert len(data) < 1000
    assert pickle.loads(data) == result
    with pytest.raises(pvit.PvitError, match="has no bundle"):
        pickle.loads(data).nearest()


def test_what_cannot_be_explained_says_why(loaded, images, tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := (images / "noise" / "0.png").read_bytes())
    result = loaded.detect(path)
    path.unlink()
    for call, cause in [
        (result.heat_map, "Cannot read .*a.png"),
        (lambda: result.nearest(0), "at least 1"),
        (lambda: result.nearest(train=images), "holds none of them"),
        (loaded.detect(data).heat_map, "Give its image again"),
        (loaded.detect(b"").nearest, "empty file"),
    ]:
        with pytest.raises(pvit.PvitError, match=cause):
            call()

"""The review page: what it shows, and marking it in Chromium."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import chromium_page
from conftest import posix_only
from PIL import Image

import pvit
from pvit.bundle.marks import image_digest, read_marks
from pvit.bundle.results import Detection
from stages.common.catalog import Catalog
from stages.detect import Outcome, Tally, review

PICTURES = {"image": "The flagged image", "heat": "Its heat map", "near": "A near training image"}


@pytest.fixture
def page_of(bundled, cli, tmp_path):
    """Runs a command in `tmp_path`, and gives the page and the messages."""

    def run(command, *arguments, bundle=bundled.workspace.bundle):
        options = ("--html", "page.html", "--device=cpu", "--precision=float32")
        code, _, messages = cli(tmp_path, command, bundle, *arguments, *options)
        assert code == 0, messages
        return (tmp_path / "page.html").read_text("utf-8"), messages

    return run


def pictures(page):
    return [page.count(f'alt="{text}"') for text in PICTURES.values()]


def test_detect_shows_the_lowest_scores_beside_the_nearest_training_images(
    page_of, bundled, loaded, images, tmp_path, monkeypatch
):
    monkeypatch.setattr(review, "MAX_IMAGES", 5)
    arguments = ("detect", images / "digits", "--false-alarm-rate", 0.5)
    page, _ = page_of(*arguments)
    lowest = sorted(loaded.detect((images / "digits").iterdir()), key=lambda r: r.score)[:5]
    assert re.findall(r'path"><bdi>(.*?)</bdi>', page) == [each.path for each in lowest]
    assert "Only the 5 lowest-scoring are shown." in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 25

    catalog, name = Catalog(bundled), loaded.manifest.choice.classifier
    train, digits = (catalog.store(name, split) for split in ("train", "ood-digits"))
    query = digits.column("features")[digits.column("paths").tolist().index(lowest[0].path)]
    bank = train.column("features")
    nearest = np.argsort(-bank @ query / np.linalg.norm(bank, axis=1))[:3]
    assert re.findall(r'<figure title="(.*?)"', page)[:3] == train.column("paths")[nearest].tolist()

    copy = shutil.copytree(bundled.workspace.bundle, tmp_path / "copy")
    assert page_of(*arguments, "--workspace", bundled.workspace.root, bundle=copy)[0] == page
    assert page_of(*arguments, "--train", images / "train", bundle=copy)[0] == page
    alone, _ = page_of(*arguments, bundle=copy)
    assert pictures(alone) == [5, 5, 0]
    assert "<code>--train FOLDER</code>" in alone


def test_a_taught_bundle_finds_its_workspace(page_of, bundled, loaded, images, tmp_path):
    loaded.teach(known={"new": sorted((images / "digits").iterdir())[:5]}).save(tmp_path / "new")
    arguments = ("detect", images / "noise/0.png", "--workspace", bundled.workspace.root)
    assert pictures(page_of(*arguments, bundle="new")[0]) == [1, 1, 3]
    root = shutil.copytree(bundled.workspace.root, tmp_path / "workspace")
    inside = shutil.move(tmp_path / "new", root)
    assert pictures(page_of(*arguments[:2], bundle=inside)[0]) == [1, 1, 3]


def test_training_images_that_do_not_match(page_of, cli, bundled, images, tmp_path):
    root = shutil.copytree(bundled.workspace.root, tmp_path / "workspace")
    settings = root / "params.yaml"
    settings.write_text(settings.read_text().replace("image_size: 32", "image_size: 48"))
    page, messages = page_of("detect", images / "noise/0.png", bundle=root / "artifacts/bundle")
    assert "will show no training images" in messages
    assert pictures(page) == [1, 1, 0]
    command = ("scan", bundled.workspace.bundle, images / "noise", "--html", "page.html")
    for option, cause in (("--workspace", "is stale"), ("--train", "holds none of them")):
        code, out, error = cli(tmp_path, *command, option, root)
        assert (code, out) == (1, "")
        assert cause in error


def test_images_in_an_archive_are_shown_and_found_once_it_is_unpacked(page_of, images, tmp_path):
    archive = shutil.make_archive(tmp_path / "batch", "zip", images / "noise")
    page, _ = page_of("scan", archive)
    assert pictures(page) == [40, 40, 120]
    listed = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["sections"]
    path, digest = listed[0][1][0]
    (tmp_path / "marks.csv").write_text(f"path,mark,digest\n{path},unknown,{digest}\n")
    with pytest.raises(pvit.PvitError, match=r"Unpack .*batch.zip beside the CSV"):
        read_marks(tmp_path / "marks.csv")
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    assert read_marks(tmp_path / "marks.csv").unknown == [tmp_path / "unpacked" / Path(path).name]


def download(page, target):
    with page.expect_download() as started:
        page.keyboard.press("d")
    started.value.save_as(target)
    with target.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


@posix_only
def test_scan_mark_reload_download_and_teach(page_of, cli, bundled, images, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MAX_IMAGES", 30)
    batch = shutil.copytree(images / "noise", tmp_path / "é, \"</script><b>' =1")
    for number in range(15):
        Image.new("RGB", (8, 8), (255 - number, 0, number)).save(batch / f"red{number}.png")
    page_of("scan", batch.relative_to(tmp_path), images / "test/d0", "--output", "scan.csv")
    with (tmp_path / "scan.csv").open(encoding="utf-8", newline="") as stream:
        scanned = list(csv.DictReader(stream))
    first, second = ({str(tmp_path / r["path"]) for r in scanned if r["group"] == n} for n in "12")
    new_class = '=<i>red</i>, "é"'

    with chromium_page() as page:
        faults, requests = [], []
        for event in ("console", "pageerror"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept(new_class))
        page.goto(url := (tmp_path / "page.html").as_uri())
        assert page.locator("#download").is_disabled()
        cards = page.locator("#group-1 article")
        assert cards.count() < len(first)
        paths = [str(tmp_path / text) for text in cards.locator(".path").all_text_contents()]

        page.click("#group-1 header >> text=All unknown")
        for _ in range(2):  # The second click takes the mark back.
            cards.nth(3).get_by_text("Skip").click()
        cards.nth(0).get_by_text("Known", exact=True).click()
        for key in ("c", "Home", "ArrowDown", "Escape", "ArrowRight", "s"):
            page.keyboard.press(key)
        for key in ("ArrowRight", "k", "x", "n", "k", "c"):
            page.keyboard.press(key)
        page.select_option("#group-2 header select", label="New class…")
        count = page.text_content("#count")
        assert count == f"Marked: {len(first) - 2} unknown, {len(second) + 1} known."

        page.reload()
        assert page.text_content("#count") == count
        assert page.locator("nav .state").all_text_contents()[:2] == ["unknown", new_class]
        rows = download(page, tmp_path / "downloads/marks.csv")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(each => each.naturalWidth)")
    assert faults == []
    assert {each for each in requests if not each.startswith("data:")} == {url}

    expected = dict.fromkeys(first - {paths[1]}, ("unknown", "")) | {paths[0]: ("known", "d1")}
    expected |= dict.fromkeys(second, ("known", f"'{new_class}"))
    assert {row["path"]: (row["mark"], row["class"]) for row in rows} == expected
    batch.rename(tmp_path / "downloads/moved")
    command = ("teach", bundled.workspace.bundle, "--labels", "downloads/marks.csv")
    assert cli(tmp_path, *command, "--output", "taught")[0] == 0
    taught = pvit.load(tmp_path / "taught", "cpu").manifest.taught
    assert (taught.unknown, taught.known) == (len(first) - 2, {"d1": 1, new_class: len(second)})


def test_a_page_of_100_000_images_shows_every_group_and_marks_all_of_one(loaded, images, tmp_path):
    real = images / "noise/0.png"
    digest, tally = image_digest(real.read_bytes()), Tally()
    gathered, sizes = review.Review(loaded, [], None), [97_000] + [10] * 300
    for group, size in enumerate(sizes, 1):
        for rank in range(size):
            path, own = (f"new/{group}-{rank}.png", f"{rank:019}") if rank else (str(real), digest)
            gathered.add(Outcome(Detection(path, "unknown", "d0", 0, 0.01, group=group), own, rank))
    tally.verdicts["unknown"] = sum(sizes)
    text = gathered.render(tally)
    assert pictures(text)[0] == len(sizes)
    assert len(text) < 100_000 * (len(str(Path.cwd())) + 50) + 2_000_000
    (tmp_path / "page.html").write_text(text, encoding="utf-8")
    with chromium_page() as page:
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("nav a").count() == len(sizes)
        page.locator("nav a").first.click()
        page.keyboard.press("u")
        assert len(download(page, tmp_path / "marks.csv")) == sizes[0]

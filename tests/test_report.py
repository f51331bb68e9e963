"""`pipeline report`: what the page says, in each kind of workspace, and how a browser shows it."""

import base64
import csv
import html
import io
import os
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import run_stages
from PIL import Image

from pvit.metrics import auroc, roc_curve
from stages import params, report, score
from stages.common.catalog import Catalog
from stages.common.groups import compare_test
from stages.common.pages import thumbnail
from stages.common.scores import current_scores
from stages.report import attention, charts, confidence, figures, findings, table
from stages.report.results import Results
from stores.scores import Row

FILES = ("report.html", "table.md", "table.tex")
ODD_CLASSES = ['<img src=x onerror="a()">', r"$\frac$ & `{{ 7*7 }}` 猫", "w" * 200]
LONG_SET = "long_" + "x" * 90
QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def read(config, name="report.html"):
    return (config.workspace.results / name).read_text(encoding="utf-8")


def words(markup):
    """What a reader sees."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def sections(config):
    return dict(re.findall(r'<section id="([\w-]+)"[^>]*>(.*?)</section>', read(config), re.S))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load(config):
    catalog = Catalog(config)
    return Results(catalog, current_scores(catalog))


def decoded(uri):
    return base64.b64decode(uri.partition(",")[2])


def mean(method, value, margin=1.0, fpr95=50.0, ood_set="mean"):
    network, detector = method.split("/")
    figures = {"auroc": value, "auroc_low": value - margin, "auroc_high": value + margin}
    names = {"network": network, "detector": detector, "ood_set": ood_set}
    return Row(**dict.fromkeys(Row.model_fields, 0) | names | figures | {"fpr95": fpr95})


@pytest.fixture(scope="module")
def reported(scored, tmp_path_factory):
    root = tmp_path_factory.mktemp("reported") / "workspace"
    shutil.copytree(scored.workspace.root, root)
    report.run(scored.at(root))
    return scored.at(root)


@pytest.fixture
def copied(reported, tmp_path):
    shutil.copytree(reported.workspace.root, tmp_path / "copy")
    return reported.at(tmp_path / "copy")


@pytest.fixture(scope="module")
def odd(new_workspace, images, tmp_path_factory):
    """Awkward names, seven OOD sets, ViPER, no prior token and two detectors."""
    root = tmp_path_factory.mktemp("odd")
    for digit, name in enumerate(ODD_CLASSES):
        (root / "train" / name).mkdir(parents=True)
        for path in sorted((images / "train" / f"d{digit}").iterdir())[:20]:
            shutil.copy(path, root / "train" / name)
    (root / "ood").mkdir()
    shutil.copy(images / "noise" / "0.png", root / "ood" / "<script>'a'&amp;.png")
    config = new_workspace(
        root / "workspace",
        "train.networks=[pvit,viper]",
        "train.prior_token=false",
        "score.detectors=[msp,ash]",
        "data.near=[a,b]",
        "bundle.false_alarm_rate=0.2",
        train=str(root / "train"),
        test=None,
        ood=[f"{name}={root / 'ood'}" for name in (*"abcdef", LONG_SET)],
    )
    run_stages(config)
    report.run(config)
    return config


def test_the_page_has_every_section_and_leads_with_the_stored_results(reported):
    found, scores = sections(reported), load(reported).scores
    assert list(found) == [
        *("summary", "false-alarms", "confidence", "groups", "networks", "table", "distributions"),
        *("roc", "guidances", "training", "attention", "taken-for-known", "taken-for-unknown"),
    ]
    rows = read_csv(reported.workspace.results / "metrics.csv")
    means = {row["detector"] + row["network"]: row for row in rows if row["ood_set"] == "mean"}
    best = max(float(row["auroc"]) for row in means.values())
    caught = 100 - float(means[f"auto{scores.choice.classifier}"]["fpr95"])
    summary = words(found["summary"])
    assert summary.startswith(f"auto catches {caught:.1f}% of the unknown images")
    assert f"with a mean AUROC of {best:.2f}." in summary
    assert scores.choice.formula in summary
    assert f"no OOD data. {scores.choice.reason.replace('`', '')}" in summary
    assert f"Agrees with its prior{scores.agreement['pvit']['test']:.1f}%" in words(read(reported))
    assert "ash, scale on tiny, pvit: assumes features" in words(found["table"])


def test_the_kept_answers_are_those_of_the_bundle(reported, loaded):
    catalog = Catalog(reported)
    items = list(catalog.split("test").items())
    threshold = loaded.manifest.threshold
    used = threshold.rows if threshold.split == "test" else []
    items = [items[row] for row in compare_test(reported).counted if row not in used]
    results = loaded.detect([item.data for item in items])
    is_correct = np.array([r.class_name == i.label for r, i in zip(results, items, strict=True)])
    kept = np.array([result.confidence for result in results]) >= 0.9
    assert 0 < kept.mean() < 1
    row = f"0.9{kept.mean():.1%}{is_correct[kept].mean():.1%}"
    assert row in words(sections(reported)["confidence"])


def test_the_curve_drops_the_least_confident_first():
    values = np.random.default_rng(0).permutation(200)
    accuracies = confidence.kept_accuracy(values, values >= 50)
    curve = dict(zip(confidence.SHARES, accuracies, strict=True))
    assert (curve[10], curve[75], curve[80], curve[100]) == (100, 100, 93.75, 75)


def test_the_three_tables_hold_the_figures_of_metrics_csv(reported):
    header, _, *lines = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in read(reported, "table.md").splitlines()
    )
    cells = {(line[0], line[1]): dict(zip(header, line, strict=True)) for line in lines}
    rows = read_csv(reported.workspace.results / "metrics.csv")
    for name in ("digits", "noise", "mean"):
        for metric, title, pick in (("fpr95", "FPR95↓", min), ("auroc", "AUROC↑", max)):
            column = [row for row in rows if row["ood_set"] == name]
            best = f"{pick(float(row[metric]) for row in column):.2f}"
            assert len(column) == len(lines)
            for row in column:
                key = ("" if row["detector"] == "auto" else row["network"], row["detector"])
                text = f"{float(row[metric]):.2f}"
                assert cells[key][f"{name} {title}"] == (f"**{text}**" if text == best else text)
    latex = re.sub(r"\\textbf\{(.*?)\}", r"**\1**", read(reported, "table.tex"))
    assert all(" & ".join(line) + r" \\" in latex for line in lines)
    shown = sections(reported)["table"]
    in_page = [text.replace("<b>", "**") for text in re.findall(r"<td>((?:<b>)?[\d.]+)", shown)]
    mean_first = [cell for line in lines for cell in (*line[-2:], *line[2:-2])]
    assert [cell[:2] == "**" for cell in in_page] == [cell[:2] == "**" for cell in mean_first]
    page, file = (np.array([float(c.strip("*")) for c in each]) for each in (in_page, mean_first))
    assert page[::2] == pytest.approx(100 - file[::2], abs=0.011)  # The share that is caught
    assert page[1::2].tolist() == file[1::2].tolist()
    assert all(read(reported, name) in html.unescape(shown) for name in FILES[1:])


def test_the_galleries_show_the_extreme_scores_of_auto(reported, tmp_path):
    score.export(reported, tmp_path / "scores.csv")
    rows, found = read_csv(tmp_path / "scores.csv"), sections(reported)

    def extremes(split, sign, count):
        own = [row for row in rows if row["split"] == split]
        own.sort(key=lambda row: sign * float(row["auto"]))
        return [(row["class"], row["path"]) for row in own[:count]]

    def shown(name):
        return re.findall(r'<b title="(.*?)">.*?class="path">(.*?)<', found[name], re.S)

    assert shown("taken-for-unknown") == extremes("test", 1, 12)
    assert shown("taken-for-known") == extremes("ood-digits", -1, 6) + extremes("ood-noise", -1, 6)


def test_an_attention_map_belongs_to_its_image_and_its_prior_logits(reported):
    import torch

    from pvit.images import decode

    results = load(reported)
    maps, network = attention.attention_maps(results, "pvit"), results.catalog.network("pvit")
    assert [each.source for each in maps] == ["known"] * 4 + ["digits"] * 2 + ["noise"] * 2
    store = results.catalog.store("tiny", "test")
    for each in maps[:4]:
        row = store.column("paths").tolist().index(each.path)
        pixels = torch.tensor(network.spec.preprocessing(decode(each.path)))[None]
        logits = torch.tensor(store.column("logits")[[row]])
        with torch.no_grad():
            patches, token = network.body.attention(network.normalise(pixels), logits)
        assert each.token == pytest.approx(100 * float(token), rel=1e-5)
        assert each.strongest == pytest.approx(100 * float(patches.max()), rel=1e-5)
        assert f"<dd>{each.token:.2f}%</dd>" in sections(reported)["attention"]


def test_a_current_report_is_kept_and_a_damaged_one_comes_back_the_same(reported, copied, cli):
    root, page = copied.workspace.root, copied.workspace.results / "report.html"
    written = page.stat().st_mtime_ns
    (copied.workspace.results / "table.md").unlink()
    assert cli(root, "report") == (0, f"{page}\n", "The report is current.\n")
    assert page.stat().st_mtime_ns == written
    page.write_bytes(page.read_bytes().replace(b"catches", b"\xff"))
    assert cli(root, "report") == (0, f"{page}\n", "")
    assert all(read(copied, name) == read(reported, name) for name in FILES)


def test_a_new_release_makes_the_report_stale(copied, monkeypatch):
    monkeypatch.setattr(report, "version", lambda _: "99.0")
    monkeypatch.setattr("stages.report.page.render", lambda results: "anew")
    assert report.run(copied).read_text().startswith("anew")


def test_stale_scores_are_refused_and_the_old_report_stays(reported, copied, cli):
    code, out, err = cli(copied.workspace.root, "report", "--set", "score.bootstrap=50")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "is stale" in err and "Run `pipeline score`." in err
    assert read(copied) == read(reported)


def test_with_no_ood_sets_and_no_training(copied):
    changes = ["data.ood={}", "data.near=[]", "train.epochs=0", "bundle.detector=tiny/msp"]
    config = params.load(copied.workspace.root, [*changes, "score.detectors=[msp]"])
    score.run(config)
    report.run(config)
    assert list(sections(config)) == [
        "summary",
        "false-alarms",
        "confidence",
        "groups",
        "networks",
        "distributions",
        "taken-for-unknown",
    ]
    text = words(read(config))
    assert "No OOD set is listed" in text and "No network was trained." in text
    assert "set in bundle.detector" in text and "chosen with no OOD data" not in text
    assert read(config, "table.tex") == f"% {read(config, 'table.md')}"


def test_with_no_training_images_and_no_labels(new_workspace, images, tmp_path):
    import timm
    from safetensors.torch import save_file

    weights = tmp_path / "own.safetensors"
    save_file(timm.create_model("test_vit", num_classes=1000, img_size=32).state_dict(), weights)
    config = new_workspace(
        tmp_path / "workspace",
        train=None,
        test=str(images / "digits"),
        ood=[f"noise={images / 'noise'}"],
        priors=[f"{name}=timm/test_vit@{weights}" for name in ("one", "two")],
    )
    run_stages(config)
    report.run(config)
    found, text = sections(config), words(read(config))
    assert {"table", "roc"} <= set(found) and not {"guidances", "training"} & set(found)
    assert "1,000 classes" in text and "accuracy is not measured" in text
    assert "since there are no training images" in text
    assert "on one, two: needs training images." in text
    assert "labelled" not in words(found["taken-for-unknown"])


def test_with_viper_no_prior_token_and_few_detectors(odd):
    found, text = sections(odd), words(read(odd))
    assert "guidances" not in found and "No guided energy was scored" in text
    assert "A plain ViT with no prior token" in text and "Prior token" not in found["attention"]
    assert "viper, val" in words(found["training"])
    assert "The best detector on viper" in words(found["summary"])
    assert "Every detector that score.detectors does not list" in text
    assert "mean-near AUROC" in read(odd, "table.md")


def test_names_stay_text(odd):
    page = read(odd)
    assert "<script" not in page and "<img src=x" not in page
    assert all(name in words(page) for name in [*ODD_CLASSES, "<script>'a'&amp;.png"])
    name = r"a_b|*c*$\x{}#%&~^<d>"
    scores = SimpleNamespace(ood_sets=[], rows=[mean(f"{name}/msp", 90)])
    assert r"| a\_b\|\*c\*\$\\x{}#%\&\~^\<d\> | msp |" in table.markdown(scores)
    escaped = (
        r"a\_b\textbar{}*c*\$\textbackslash{}x\{\}\#\%\&\textasciitilde{}\textasciicircum{}"
        r"\textless{}d\textgreater{}"
    )
    assert f"{escaped} & msp &" in table.latex(scores)
    chart = charts.intervals([charts.Estimate(r"$\oops$ <b>", 50, 40, 60, charts.BLUE)], "%")
    assert r">$\oops$ &lt;b&gt;</text>" in decoded(chart).decode()


@pytest.mark.parametrize(
    ("rows", "terms", "expected"),
    [
        (
            [mean("p/auto", 95), mean("p/msp", 90), mean("pvit/pge-ed", 91)],
            ["msp", "knn"],
            [
                "`auto` does best, with a mean AUROC of 95.00. The runner-up is `pvit/pge-ed` with "
                "91.00. The lead of 4.00 points is outside the 95% intervals.",
                "PViT's guided energy beats the best detector on the prior.",
            ],
        ),
        (
            [mean("p/auto", 80), mean("p/msp", 90), mean("p/knn", 89), mean("pvit/pge-ed", 70)],
            ["msp", "knn"],
            [
                "`p/msp` does best, with a mean AUROC of 90.00. The runner-up is `p/knn` with "
                "89.00. The lead of 1.00 points is inside the 95% intervals, so it may be chance.",
                "`auto` loses to `p/msp`, and ranks 3 of 4. The lead of 10.00 points is outside",
                "PViT's guided energy loses to the best detector on the prior.",
            ],
        ),
        (
            [mean("p/auto", 90), mean("p/msp", 90), mean("p/energy", 60)],
            ["msp"],
            ["`auto` does best, with a mean AUROC of 90.00. The runner-up is `p/energy`"],
        ),
        (
            [mean("p/auto", 99), mean("p/msp", 99, fpr95=1), mean("p/knn", 99, fpr95=2)],
            ["msp", "knn"],
            ["`p/msp` shares first place", "`auto` has the same AUROC."],
        ),
        ([mean("p/auto", 90), mean("p/msp", 90)], ["msp"], ["Only `auto` was scored."]),
    ],
    ids=["auto wins", "auto and PViT lose", "auto is one detector", "a tie", "no rival"],
)
def test_the_verdict(rows, terms, expected):
    choice = SimpleNamespace(terms=[SimpleNamespace(network="p", detector=name) for name in terms])
    catalog = SimpleNamespace(guide="p", trained=["pvit"])
    said = findings.findings(Results(catalog, SimpleNamespace(rows=rows, choice=choice)))
    for finding, start in zip(said, expected, strict=True):
        assert " ".join(finding).startswith(start)


def test_charts_of_50000_scores_stay_small_and_true():
    random = np.random.default_rng(0)
    known, unknown = random.normal(2, 1, 50_000), random.normal(0, 1, 50_000)
    x, y = figures._thin(*roc_curve(known, unknown))
    assert len(x) <= 400
    assert np.trapezoid(y, x) / 100 == pytest.approx(auroc(known, unknown), abs=0.02)
    chart = charts.distributions(known, dict.fromkeys("abcdefg", unknown), ["note"] * 7)
    assert len(chart) < 50_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scores", "label"),
    [([0.0], "score"), ([1.0, 1 - 1e-16], "score"), (-np.logspace(-9, 1), "−log₁₀(−score)")],
    ids=["one", "saturated", "ten decades"],
)
def test_awkward_scores_are_drawn(scores, label):
    chart = charts.distributions(np.array(scores), {"same": np.array(scores)}, [""])
    assert f">{label}</text>" in decoded(chart).decode()


def test_a_thumbnail_keeps_its_aspect_and_is_never_enlarged():
    for size, expected in {(600, 300): (112, 56), (8, 8): (8, 8), (3000, 1): (112, 1)}.items():
        file = io.BytesIO()
        Image.new("RGBA", size).save(file, "PNG")
        small = Image.open(io.BytesIO(decoded(thumbnail(file.getvalue()))))
        assert (small.format, small.size) == ("JPEG", expected)


def test_in_chromium_on_a_desktop_and_a_phone(reported, odd):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert "CI" not in os.environ, "CI needs chromium on PATH"
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        page = browser.new_page(offline=True)
        requests, messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        urls = [(each.workspace.results / "report.html").as_uri() for each in (reported, odd)]
        for url in urls:
            page.goto(url)
            interval = page.locator("td small").first
            assert not interval.is_visible()
            page.check("#intervals")
            assert interval.is_visible()
            page.locator("summary").first.click()
            for width in (1280, 390):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                sizes = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.width])")
                assert len(sizes) > 40 and all(loaded and shown > 90 for loaded, shown in sizes)
                drawn = "[...document.querySelectorAll('.panels img')].map(i => i.width)"
                assert min(page.evaluate(drawn)) >= 300
            links = "[...document.links].every(a => document.querySelector(a.hash))"
            assert page.evaluate(links) and page.evaluate("document.scripts.length") == 0
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == urls
    assert messages == []

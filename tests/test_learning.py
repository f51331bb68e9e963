"""`scan`, `teach` and `calibrate` on a real bundle, through the Python API."""

from bundles import close, scores_of

import pvit


def files(folder):
    return sorted(folder.rglob("*.png"))


def flagged(results):
    return sum(each.verdict == "unknown" for each in results) / len(results)


def test_a_taught_bundle_is_saved_whole(loaded, images, tmp_path):
    unknown, known = files(images / "digits"), files(images / "test")
    taught = loaded.teach(unknown=unknown[:20], known={"noise": files(images / "noise")[:8]})
    taught.save(tmp_path / "taught")
    again = pvit.load(tmp_path / "taught", "cpu", "float32")
    assert scores_of(again.detect(known)) == close(scores_of(taught.detect(known)))
    assert again.classes == [*loaded.classes, "noise"]

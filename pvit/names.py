"""What the names of files and folders mean: clutter, classes, and the splits of an export."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from pvit.errors import PvitError

Parts = tuple[str, ...]
"""A path as the names of its levels."""

KNOWN = "known"
"""The one class of training images that have no labels."""

_SYSTEM_NAMES = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "Thumbs.db",
    "desktop.ini",
}
_SPLIT = re.compile(
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|(?P<test>test|testing|eval))"
    r"(?:[-_ ]?(?:set|data|images))?",
    re.IGNORECASE,
)


def is_hidden(name: str) -> bool:
    """Whether one part of a path is something that a system or a tool left there."""
    return (name.startswith(".") and name != "..") or name in _SYSTEM_NAMES


def as_text(name: str) -> str:
    r"""A file name that JSON and Zarr can hold: bytes that are not UTF-8 become \xNN."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def class_name(name: str) -> str:
    """One spelling of a class, since macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", as_text(name))


def folder_class(folder: Parts, depth: int = 1) -> str | None:
    """The class of the images in a folder: its first `depth` levels, or as many as it has."""
    return class_name("/".join(folder[:depth])) or None


def count_classes(folders: Mapping[Parts, int], depth: int = 1) -> Counter[str | None]:
    """Images by class, from the number directly in each folder. An empty class counts 0."""
    parents = {folder[:level] for folder in folders for level in range(len(folder))}
    counts: Counter[str | None] = Counter()
    for folder, images in folders.items():
        if images or (folder and folder not in parents):
            counts[folder_class(folder, depth)] += images
    return counts


def check_spellings(classes: Iterable[str], where: str) -> None:
    """Refuse two classes that are one name, typed in two ways."""
    first: dict[Parts, str] = {}
    for name in sorted(set(classes)):
        other = first.setdefault(tuple(map(_plain, name.split("/"))), name)
        if other != name:
            raise PvitError(
                f"{other!r} and {name!r} in {where} look like two spellings of one class. "
                "Use one spelling, or if they are two classes, give them clearly different names."
            )


def same_class(name: str, classes: Collection[str]) -> str:
    """The one of `classes` that `name` spells, or else `name`, as a new class.

    A spreadsheet may change a name's case, and saves 007 as 7 or 7.0.
    """

    def key(text: str) -> str:
        number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", text)
        return number[1] if number else _plain(text)

    name = class_name(name)
    alike = [each for each in classes if key(each) == key(name)]
    if len(alike) > 1 and name not in alike:
        raise PvitError(f"The class {name!r} could be {alike[0]!r} or {alike[1]!r}. Write which.")
    return alike[0] if len(alike) == 1 else name


def _plain(name: str) -> str:
    """A name without case, stray punctuation, or the choice of space, `_` or `-` between words.

    Signs and digits stay, as in C++, A- and 1.0. So does the case of a lone letter.
    """
    name = unicodedata.normalize("NFKC", name)
    visible = "".join(each for each in name if each.isprintable() or each.isspace())
    trimmed = " ".join(visible.split()).rstrip(".,;: ") or name
    spaced = re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", trimmed)
    return spaced if len(spaced) == 1 else spaced.casefold()


def export_splits(folders: Collection[str]) -> dict[str, list[str]] | None:
    """If these top folders are a data set's splits, those to use as `train` and as `test`.

    Validation images are for testing where there are no test images, and else for training.
    """
    found: dict[str | None, list[str]] = {"train": [], "val": [], "test": [], None: []}
    for name in sorted(folders):
        match = _SPLIT.fullmatch(name)
        found[match.lastgroup if match else None].append(name)
    train, val, test, others = found.values()
    if not (train and (val or test)) or 2 * len(others) > len(folders):
        return None
    return {"train": train + val, "test": test} if test else {"train": train, "test": val}


def class_depth(classes: Sequence[str]) -> int:
    """How many levels of folders it takes to name these classes."""
    return 1 + max(name.count("/") for name in classes)

"""The review page: one HTML file of the flagged images, which the user marks for `teach`."""

import base64
import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from pvit.bundle.detecting import Bundle
from pvit.bundle.explaining import Explainer, Training
from pvit.bundle.marks import COLUMNS, image_digest
from pvit.bundle.results import Detection, Neighbour
from pvit.bundle.rows import spaced
from pvit.errors import PvitError
from pvit.files import fingerprint
from pvit.images import UnreadableImage, read_file
from pvit.names import as_text
from pvit.progress import progress
from pvit.tables import FORMULA_STARTS
from stages.common.pages import page_template, shrunk_uri, thumbnail
from stages.detect import Outcome, Tally, read_items

log = logging.getLogger(__name__)

# So many images get a heat map. With more groups than that, each further group gets one picture.
MAX_IMAGES = 200
MAX_ERRORS = 100
# A group's further pictures are folded away.
FIRST_CARDS = 12
SIDE, NEIGHBOUR_SIDE = 144, 80

HEAT = "Beside each image, its heat map shows the parts that are least like the training images."
NEAREST = "Below it are the nearest training images, with their class and cosine."
NO_IMAGES = (
    "To see those images, and sharper heat maps, give `--train FOLDER` or `--workspace DIR`."
)
NO_ROWS = "To see heat maps and the nearest training images, give `--workspace DIR`."


@dataclass
class Card:
    result: Detection
    digest: str
    picture: str | None = None
    heat_map: str | None = None
    neighbours: list[tuple[Neighbour, str | None]] = field(default_factory=list)


@dataclass
class Section:
    """A group, or else the flagged images that are in none."""

    group: int | None
    title: str
    count: int
    members: list[Outcome]
    """The images that can be marked: all of a group, and of the others the pictured ones."""
    cards: list[Card]

    @property
    def id(self) -> str:
        return f"group-{self.group}" if self.group else "others"

    @property
    def classes(self) -> list[tuple[str | None, int]]:
        return Counter(each.result.class_name for each in self.members).most_common(3)


class Review:
    """Keeps every group, the lowest-scoring other images and the first errors, but no pixels."""

    def __init__(self, bundle: Bundle, paths: Sequence[str], training: Training | None) -> None:
        self.bundle, self.paths, self.training = bundle, paths, training
        self._errors: list[Detection] = []
        self._groups: dict[int, list[Outcome]] = defaultdict(list)
        self._others: list[Outcome] = []

    def add(self, each: Outcome) -> None:
        if each.result.verdict == "error" and len(self._errors) < MAX_ERRORS:
            self._errors.append(each.result)
        elif each.result.group:
            self._groups[each.result.group].append(each)
        elif each.result.verdict == "unknown":
            self._others.append(each)
            if len(self._others) > 2 * MAX_IMAGES:
                self._others = _ranked(self._others)[:MAX_IMAGES]

    def render(self, tally: Tally) -> str:
        sections = self._sections(tally.verdicts["unknown"])
        self._illustrate(cards := [card for section in sections for card in section.cards])
        script = files("stages.detect").joinpath("review.js").read_text(encoding="utf-8")
        folder = Path.cwd()
        listed = [
            (section.id, [(_absolute(folder, each), each.digest) for each in section.members])
            for section in sections
        ]
        return page_template("detect", "review.html.jinja").render(
            tally=tally,
            sections=sections,
            errors=self._errors,
            classes=self.bundle.classes,
            formula=self.bundle.manifest.choice.formula,
            legend=_legend(cards),
            first_cards=FIRST_CARDS,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data={
                # The browser keeps marks under this name, so other groups never inherit them.
                "id": fingerprint(listed),
                "classes": self.bundle.classes,
                "columns": COLUMNS,
                "formulaStarts": FORMULA_STARTS,
                "sections": listed,
            },
        )

    def _sections(self, flagged: int) -> list[Section]:
        groups = {number: _ranked(self._groups[number]) for number in sorted(self._groups)}
        others = _ranked(self._others)
        limit = _share([*map(len, groups.values()), len(others)])
        sections = [
            Section(
                number, f"Group {number}", len(members), members, _cards(_spread(members, limit))
            )
            for number, members in groups.items()
        ]
        if shown := others[:limit]:
            count = flagged - sum(section.count for section in sections)
            title = "In no group" if groups else "Flagged"
            sections.append(Section(None, title, count, shown, _cards(shown)))
        return sections

    def _illustrate(self, cards: list[Card]) -> None:
        """Read the pictured images again, since the groups were not known the first time."""
        explained: list[Card] = []

        def images() -> Iterator[bytes]:
            for card, image in progress("review page", _reread(cards, self.paths), len(cards)):
                card.picture = thumbnail(image, SIDE)
                if len(explained) < MAX_IMAGES:
                    explained.append(card)
                    yield image

        pending = images()
        if self.training:
            try:
                self._explain(self.training, pending, explained)
            except PvitError as error:
                log.warning("The page lacks training images: %s", error)
        for _ in pending:
            pass

    def _explain(self, training: Training, images: Iterable[bytes], cards: list[Card]) -> None:
        pictures: dict[int, str] = {}
        for number, found in enumerate(Explainer(self.bundle, training).explain(images)):
            for row in (rows := found.rows.tolist()):
                if row not in pictures and (image := training.image(row)) is not None:
                    with suppress(UnreadableImage):
                        pictures[row] = thumbnail(image, NEIGHBOUR_SIDE)
            cards[number].neighbours = [
                *zip(found.neighbours, map(pictures.get, rows), strict=True)
            ]
            if heat_map := found.heat_map():
                cards[number].heat_map = shrunk_uri(heat_map.picture, SIDE)


def _ranked(images: list[Outcome]) -> list[Outcome]:
    return sorted(images, key=lambda each: each.rank)


def _share(sizes: list[int]) -> int:
    """The most pictures that each section may have, so that all have at most MAX_IMAGES."""
    limits = range(MAX_IMAGES, 1, -1)
    return next((n for n in limits if sum(min(size, n) for size in sizes) <= MAX_IMAGES), 1)


def _spread(members: list[Outcome], limit: int) -> list[Outcome]:
    """A sample from the most typical image to the least. So are the first cards alone."""
    sample = spaced(len(members), limit).tolist()
    first = [sample[place] for place in spaced(len(sample), FIRST_CARDS).tolist()]
    return [members[place] for place in dict.fromkeys(first + sample)]


def _cards(images: list[Outcome]) -> list[Card]:
    return [Card(each.result, each.digest) for each in images]


def _absolute(folder: Path, each: Outcome) -> str:
    """A browser saves the marks in a folder of its own choice."""
    return as_text(os.path.join(folder, str(each.result.path)))  # noqa: PTH118 - 5 times as fast


def _reread(cards: list[Card], paths: Sequence[str]) -> Iterator[tuple[Card, bytes]]:
    """Each card's image, unless it has changed. Files come first, then those inside archives."""
    packed: dict[str, list[Card]] = defaultdict(list)
    for card in cards:
        try:
            image = read_file(Path(str(card.result.path)))
        except UnreadableImage:
            image = b""
        if image_digest(image) == card.digest:
            yield card, image
        else:
            packed[card.digest].append(card)
    for item in read_items(paths, Tally()) if packed else ():
        yield from ((card, item.data) for card in packed.pop(image_digest(item.data), ()))
        if not packed:
            return


def _legend(cards: list[Card]) -> list[str]:
    pictures = [picture for card in cards for _, picture in card.neighbours]
    if not pictures:
        return [NO_ROWS]
    heat = [HEAT] if any(card.heat_map for card in cards) else []
    return [*heat, NEAREST] if any(pictures) else [*heat, NEAREST, NO_IMAGES]

"""One HTML page of the images that `detect` flagged, each beside its nearest training images."""

import heapq
import logging
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from pvit.bundle.detecting import Bundle, Detection, Prepared
from pvit.detectors.numerics import unit
from pvit.errors import PvitError
from pvit.inputs import batches
from pvit.preprocessing import prepare
from stages import params
from stages.common.catalog import Catalog
from stages.common.pages import page_template, thumbnail
from stages.detect import Tally
from stores.outputs import Store

log = logging.getLogger(__name__)

MAX_IMAGES = 100
MAX_ERRORS = 100
NEIGHBOURS = 3


@dataclass(frozen=True)
class Neighbour:
    path: str
    class_name: str
    cosine: float
    picture: str


@dataclass
class Flagged:
    result: Detection
    picture: str
    pixels: Prepared
    neighbours: list[Neighbour] = field(default_factory=list)


class Gallery:
    """Keeps the lowest-scoring unknown images and the first errors, however many pass by.

    The workspace is the one that is named, which must match the bundle, or else the one that the
    bundle lies in, if it does.
    """

    def __init__(self, bundle: Bundle, folder: Path, workspace: Path | None = None) -> None:
        self.bundle = bundle
        self.errors: list[Detection] = []
        self._lowest: list[tuple[float, int, Flagged]] = []
        self._seen = 0
        self._catalog: Catalog | None = None
        root = workspace or folder.resolve().parent.parent
        if workspace or (root / params.PARAMS_FILE).is_file():
            try:
                self._catalog = self._matching(root, folder)
            except PvitError as error:
                if workspace:
                    raise
                log.warning("The gallery will show no training images: %s", error)

    def add(self, result: Detection, image: bytes) -> None:
        if result.verdict == "error" and len(self.errors) < MAX_ERRORS:
            self.errors.append(result)
        if result.verdict != "unknown" or result.score is None:
            return
        full = len(self._lowest) == MAX_IMAGES
        if full and -result.score <= self._lowest[0][0]:
            return
        self._seen += 1
        entry = Flagged(result, thumbnail(image), prepare(image, self.bundle.group.preprocessings))
        push = heapq.heapreplace if full else heapq.heappush
        push(self._lowest, (-result.score, -self._seen, entry))

    def render(self, tally: Tally) -> str:
        flagged = [entry for *_, entry in sorted(self._lowest, reverse=True)]
        if self._catalog and flagged:
            try:
                self._add_neighbours(self._catalog, flagged)
            except PvitError as error:
                log.warning("The gallery lacks training images: %s", error)
        return page_template("detect", "gallery.html.jinja").render(
            tally=tally, flagged=flagged, errors=self.errors, choice=self.bundle.manifest.choice
        )

    def _matching(self, root: Path, folder: Path) -> Catalog:
        catalog, manifest = Catalog(params.load(root)), self.bundle.manifest
        name, config = manifest.choice.classifier, catalog.config
        listed = config.has_train and name in catalog.networks
        if not listed or catalog.manifest(name).identity != manifest.network(folder, name).identity:
            raise PvitError(f"The workspace {root} does not hold this bundle's network {name}.")
        catalog.store(name, "train")
        return catalog

    def _add_neighbours(self, catalog: Catalog, flagged: list[Flagged]) -> None:
        name = self.bundle.manifest.choice.classifier
        pixels = batches((entry.pixels for entry in flagged), self.bundle.batch_size)
        features = torch.cat([self.bundle.outputs(each)[name].features.cpu() for each in pixels])
        cosines, rows = _nearest(features, catalog.store(name, "train"))
        split = catalog.split("train")
        for entry, values, found in zip(flagged, cosines.tolist(), rows.tolist(), strict=True):
            for cosine, row in zip(values, found, strict=True):
                path, label, image = split.image(row)
                neighbour = Neighbour(path, split.classes[label], cosine, thumbnail(image))
                entry.neighbours.append(neighbour)


def _nearest(features: Tensor, store: Store) -> tuple[Tensor, Tensor]:
    """The cosines and rows (N, NEIGHBOURS) of the nearest stored features, in one pass."""
    queries = unit(features)
    best, rows = queries[:, :0], queries[:, :0].long()
    for chunk in store.chunks:
        cosines = queries @ unit(torch.from_numpy(store.read("features", chunk))).T
        numbers = chunk * store.manifest.chunk_rows + torch.arange(cosines.shape[1])
        rows = torch.cat([rows, numbers.expand_as(cosines)], dim=1)
        best, kept = torch.cat([best, cosines], dim=1).topk(min(NEIGHBOURS, rows.shape[1]))
        rows = rows.gather(1, kept)
    return best, rows

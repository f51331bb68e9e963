"""The input of fitting: each network's outputs and each split's labels. It needs no torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from pvit.networks.spec import NetworkSpec

if TYPE_CHECKING:
    from torch import Tensor

    from pvit.fitting.rehearsal import Rehearsed
    from pvit.outputs import Head, Outputs

Training = Literal["frozen", "fine-tuned", "scratch"]


class NetworkRows(NamedTuple):
    spec: NetworkSpec
    head: "Head"
    outputs: Mapping[str, Iterable["Outputs"]]
    """By split, batches that can be read more than once, with labels as positions in
    `spec.classes`. All networks must cut a split into the same batches."""
    training: Training = "frozen"
    own_head: bool = False
    """Whether a prior came with its head, so that none was fitted."""
    specialised: bool = False
    """Whether a prior was trained on these classes alone."""
    far: "Tensor | None" = None
    """A prior's features of the made-up far images."""
    rehearsed: "Rehearsed | None" = None
    """A fine-tuned network's scores when it was trained without some of the classes."""
    trunk: str | None = None
    """The prior that a trained network started from."""


class SplitRows(NamedTuple):
    labels: np.ndarray
    """Each image's position in `Rows.classes`; -1 for none."""
    counted: np.ndarray
    """One row of each group. In a separate `test`, only of groups with no training image."""
    copies: Sequence[Sequence[int]] = ()
    """The rows of each group of several images, in the splits cut from the training images."""

    @property
    def firsts(self) -> np.ndarray:
        """For each row, the first row of its group."""
        firsts = np.arange(len(self.labels))
        for rows in self.copies:
            firsts[list(rows)] = rows[0]
        return firsts


@dataclass(frozen=True)
class Rows:
    """Choosing reads the outputs of `train` and `val`. Assembling also reads `calibration`, and
    `test` if that has images."""

    classes: list[str]
    splits: Mapping[str, SplitRows]
    networks: Mapping[str, NetworkRows]
    guide: str
    """The prior that guides the trained networks. Without those, the first prior."""
    separate_test: bool = False
    """Whether the user gave `test`, so that it was not cut from the training images."""
    image_name: Callable[[str, int], str] = "image {1} of `{0}`".format
    """From a split and a row to the image's name in an error message."""
    val_was_seen: bool = False
    """Whether the classifier was trained on `val`, while the user vouches that `calibration` is new
    to it. The confidence is then fitted on the labelled rows of `calibration`."""
    calibration_is_cut: bool = False
    """Whether `calibration` is just a default share of the training images, so that a fit on few
    images may use it too."""

    @property
    def has_train(self) -> bool:
        return "train" in self.splits

    @property
    def priors(self) -> list[str]:
        return [name for name, each in self.networks.items() if each.training == "frozen"]

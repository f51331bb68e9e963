"""The JSON that rebuilds a network offline. Reading it needs no torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pvit.files import fingerprint
from pvit.manifest import Manifest, Record, check_file
from pvit.preprocessing import Preprocessing
from pvit.versioning import Added, stable_dump

WEIGHTS_FILE = "weights.safetensors"

# For `train` and `val`, the points of a trained network's learning curves.
Curves = dict[str, list[dict[str, int | float]]]


class PriorToken(Record):
    alpha: float
    block: int
    """The number of blocks that run before the token joins."""


class NetworkSpec(Record):
    library: Literal["timm", "torchvision", "transformers", "factory", "scratch"]
    architecture: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    cut: list[str] = Field(default_factory=list)
    """The layers of the library's model that formed its head, and are taken out."""
    preprocessing: Preprocessing
    width: int = 0
    classes: list[str] = Field(default_factory=list)
    prior: str | None = None
    """The name of the network whose logits come with this one's outputs."""
    token: PriorToken | None = None
    probabilities: Annotated[bool, Added(was=False)] = False
    """Whether the body ends in a softmax. The features are then the logarithms of its output."""

    def is_specialised(self, own_head: bool) -> bool:
        """Whether a prior was trained on these classes alone, as far as its own head shows.

        A factory's head, whose first size is not recorded, counts as trained on them.
        """
        outputs = self.arguments.get("num_classes") or self.arguments.get("num_labels") or 0
        return own_head and outputs <= len(self.classes)


class NetworkManifest(Manifest):
    spec: NetworkSpec
    weights: str
    """The digest of the weights file."""
    own_head: bool = False
    """Whether a prior came with its head, so that its body has been trained on these classes."""
    settings: dict[str, Any] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    """Digests of the user's files that the network was made from, by their role."""
    curves: Curves = Field(default_factory=dict)
    rehearsal: str | None = None
    """The digest of the rehearsal file, which only a workspace keeps."""
    probe: list[float] = Field(default_factory=list)
    """A factory's outputs on the probe image, which show whether a function builds this network."""

    @property
    def specialised(self) -> bool:
        return self.spec.is_specialised(self.own_head)

    @property
    def identity(self) -> str:
        """Stands for the whole function from an image to its logits."""
        return fingerprint(stable_dump(self.spec), self.weights)

    def verify(self, folder: Path, remedy: str) -> None:
        check_file(folder / WEIGHTS_FILE, self.weights, remedy)

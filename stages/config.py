"""Every setting, with its default and its description, written once."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_validator,
)

from pvit.detector_names import DetectorName, parse_list, parse_sum
from pvit.effort import DEFAULT_PRIORS, Effort
from pvit.errors import PvitError
from pvit.preprocessing import Interpolation
from pvit.versioning import Added
from stores.workspace import Workspace

RESERVED_NAMES = ("pvit", "viper", "auto", "mean", "mean-near", "mean-far")


def _check_name(name: str) -> str:
    """Names become folders and reach the shell through DVC, so they are kept plain."""
    plain = name.replace("-", "").replace("_", "").replace(".", "")
    if not (plain.isascii() and plain.isalnum() and name[0].isalnum() and len(name) <= 100):
        raise ValueError(f"the name {name!r} may hold only letters, digits, '-', '_' and '.'")
    if name in RESERVED_NAMES:
        raise ValueError(f"the name {name!r} is reserved; choose another")
    return name


def _check_paths(value: Any) -> Any:
    """Pydantic's own message would name only one of the two forms."""
    paths = value if isinstance(value, list) else [value]
    if not paths or any(path == "" or not isinstance(path, str | int | float) for path in paths):
        raise ValueError("give a path, or a list of paths")
    return value


def _spell_detectors(texts: list[str]) -> list[str]:
    try:
        return [str(name) for name in parse_list(texts)]
    except PvitError as error:
        raise ValueError(str(error)) from None


Paths = Annotated[str | list[str], BeforeValidator(_check_paths)]
Name = Annotated[str, AfterValidator(_check_name)]
Share = Annotated[float, Field(ge=0, le=1)]
OpenShare = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Guidance = Literal["ce", "ed", "kl"]
TrainedName = Literal["pvit", "viper"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, 1, cutoff=0)
                raise ValueError(f"unknown key {key!r}; did you mean {nearest[0]!r}?")
        return values


class Data(Section):
    id: dict[Literal["train", "test"], Paths] = {}
    """Paths of the known images. Without `test`, it is cut from `train`. Without `train`, the
    priors' own heads are evaluated. Each takes a path or a list of paths; after changing a path
    into a list, run `pipeline pack` once, which updates dvc.yaml."""
    ood: dict[Name, str] = {}
    """Optional OOD test sets, as NAME: PATH. Use {} for none."""
    near: list[Name] = []
    """The OOD sets that resemble the known images. The others then count as far."""
    fetch: list[Name] = []
    """Data sets that `pipeline fetch` writes to datasets/NAME.tar, for use as paths above."""
    root: str | None = None
    """The folder that the paths in image lists start from. Unset: each list's own folder."""
    class_depth: Count = 1
    """How many levels of folders name a class. At 2, Fruit/Apple/1.jpg has the class
    Fruit/Apple."""
    find_copies: bool = True
    """Whether near-copies are found from their pixels and kept in one split. Identical files and
    a list's `group` column are grouped either way."""
    new_to_priors: bool = False
    """Set this if your own classifier was not trained on the training images. They can then set
    the threshold, and no test images are needed."""
    val_share: OpenShare = 0.1
    """Share of the training images that chooses the head's penalty and the detector."""
    calibration_share: OpenShare | None = None
    """Share of the training images that sets the threshold. Unset: a
    tenth, or up to a quarter to reach 45 images. It always grows to what the rate needs. Setting it
    also keeps a small data set from being cross-fitted."""
    test_share: OpenShare = 0.1
    """Share of the training images that becomes `test` when no test images are given."""
    shard_size: Count = 256
    """Images in a shard, and so rows in a Zarr chunk."""
    max_unreadable: Share = 0.1
    """Share of a source's images that may be unreadable before `pack` stops."""


class Prior(Section):
    model: str
    """timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    returns your classifier factory/FILE.py:FUNCTION."""
    try_at: Literal["medium", "high"] | None = None
    """The least `effort` at which it is tried on a sample. It is then used only if it helps.
    Unset: it is always used."""
    weights: str | None = None
    """A local .safetensors, .pt or .pth state dict, in place of the published weights."""
    classes: list[str] | str | None = None
    """The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    Unset: the model's own, or for your own weights the sorted class folders."""
    own_head: bool = True
    """Whether the model's head is used where it covers your classes. If not, one is fitted."""
    size: Count | None = None
    """Input size in pixels. Unset: `image_size`, or else the model's own."""
    frame: Annotated[Literal["auto", "own", "crop", "squash", "pad"], Added(was="own")] = "auto"
    """How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's
    `own` way. `auto` shows the whole frame, unless the model's own head is used."""
    interpolation: Annotated[Interpolation | None, Added(was=None)] = None
    """The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own."""
    crop: Annotated[float, Field(gt=0, le=1)] | None = None
    """Share of the shorter side that the centre crop keeps. Unset: the model's own."""
    mean: tuple[float, float, float] | None = None
    """Channel means on a scale of 0 to 1. Unset: the model's own."""
    std: tuple[float, float, float] | None = None
    """Channel deviations on a scale of 0 to 1. Unset: the model's own."""


class Scratch(Section):
    width: Count = 384
    """Width of a token."""
    depth: Count = 12
    """Number of blocks."""
    heads: Count = 6
    """Attention heads in a block."""
    mlp_width: Count = 768
    """Hidden width of a block's MLP."""
    patch_size: Count = 16
    """Side of a patch in pixels."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class Train(Section):
    networks: list[TrainedName] = ["pvit"]
    """What to train: `pvit`, and `viper`, a plain ViT with the position-shuffle objective."""
    prior: Name | None = None
    """The prior whose logits PViT reads. Unset: the first, or the best in the rehearsal if some
    have `try_at`."""
    trunk: str = "prior"
    """Where the weights start: a prior's name, `scratch`, timm/NAME, or `prior` for
    `train.prior` or else the first. DINOv2-S stands in for a prior that is no plain timm ViT."""
    epochs: Annotated[int, Field(ge=0)] | None = None
    """Passes over the training images; 0 trains nothing. Unset: the rehearsal chooses."""
    batch_size: Count | None = None
    """Images in a step, over all processes together. Unset: 16, and up to 256 for many images."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """AdamW's peak rate. It rises linearly, then falls linearly to zero. Unset: the rehearsal
    chooses."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the steps over which the rate rises."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's decay of the weight matrices."""
    frozen: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Share of a pretrained trunk's blocks that stay fixed. The prior token enters after them.
    Unset: the rehearsal chooses."""
    patch_dropout: Annotated[float, Field(ge=0, lt=1), Added(was=0.0)] = 0.5
    """Share of the patches that the trained blocks do not see in a step."""
    prior_token: bool = True
    """Whether PViT gets the prior token. Without it, it is a plain ViT."""
    alpha: Annotated[float, Field(ge=0)] = 0.1
    """Scale of the prior token."""
    prior_dropout: Share = 0.5
    """Share of the training rows whose prior token is blanked, so that PViT reads the image."""
    viper_weight: Annotated[float, Field(ge=0)] = 0.5
    """Weight of the loss that asks for uniform predictions on position-shuffled images."""
    viper_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Share of each batch that is also shown shuffled."""
    logit_scale: Annotated[float, Field(gt=0), Added(was=1.0)] = 0.5
    """Multiplies a pretrained trunk's logits at the start. A PViT that starts less sure than its
    prior gives better `ed` and `kl` guidance."""
    logit_offset: float = 10.0
    """Added to all logits at the start. It changes no prediction, but keeps the `ed` guidance from
    being the distance between two nearly equal vectors."""
    scratch: Scratch = Scratch()
    """The size of a trunk that is trained from scratch."""

    @model_validator(mode="after")
    def _check_viper(self) -> Self:
        if "viper" in self.networks and not self.viper_weight:
            raise ValueError("the network `viper` needs a viper_weight above 0")
        return self


class Score(Section):
    detectors: Annotated[list[str], AfterValidator(_spell_detectors)] | None = None
    """The detectors in the table, such as `knn`, `knn(k=5)`, `mine.py:Nearness` or
    `pytorch-ood:ViM(d=64)`. Unset: all that suit each network."""
    guidance: Guidance | None = None
    """The one guidance that is shown, and that leads metrics.json. Unset: all three."""
    bank_size: Count = 200_000
    """Most training rows that the neighbour detectors keep."""
    bootstrap: Count = 1000
    """Resamples behind each 95% interval."""


class Bundle(Section):
    detector: str = "auto"
    """`auto`, or NETWORK/DETECTOR such as pvit/pge-ed, or several joined by +. DETECTOR is
    written as in `score.detectors`."""
    false_alarm_rate: OpenShare = 0.05
    """Share of known images that may be called unknown. `detect` can override it."""
    unknown: list[str] = []
    """Folders or files of unknown images to teach the bundle, as for `teach --unknown`."""
    known: list[str] = []
    """Class folders of known images to teach the bundle, as for `teach --known`."""
    labels: list[str] = []
    """CSV files of marks from the review page, as for `teach --labels`."""


class Runtime(Section):
    device: str = "auto"
    """`auto` (CUDA, then MPS, then the CPU) or a torch device."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` takes bfloat16 where the hardware computes in it. Heads stay in float32."""
    backend: Literal["auto", "torch", "openvino"] = "auto"
    """What runs the networks on a CPU. `auto` takes OpenVINO where a job repays its start."""
    batch_size: Count | None = None
    """Images in an inference batch. Unset: chosen for the device."""
    workers: Count | None = None
    """Workers that decode images. Unset: chosen from the number of cores."""
    processes: Count = 1
    """Processes, one a GPU, that `precompute-priors`, `train` and `predict` start by torchrun."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the splits, the training and the intervals."""
    image_size: Count | None = None
    """Input size of every network. Unset: each uses its own, and DINOv2 uses 224."""
    effort: Effort = "auto"
    """Trades time for detection. `low` tries no optional prior, and trains once. `medium` tries
    the smaller ones, and rehearses the training. `high` tries them all, and may train longer.
    `auto` is `high` on a CUDA GPU, and else `medium`."""
    data: Data = Data()
    """The images: folders, archives, WebDataset shards or lists."""
    priors: Annotated[dict[Name, Prior], Field(min_length=1)] = {
        name: Prior(**offer._asdict(), own_head=not offer.try_at)
        for name, offer in DEFAULT_PRIORS.items()
    }
    """The frozen networks, by the name that they get in the results."""
    train: Train = Train()
    """How PViT and ViPER are trained."""
    score: Score = Score()
    """How detectors are compared."""
    bundle: Bundle = Bundle()
    """The detector that is deployed."""
    runtime: Runtime = Runtime()
    """How work uses the machine. A change here makes nothing stale."""

    _root: Path = PrivateAttr(default_factory=Path.cwd)
    _outer_root: Path | None = PrivateAttr(default=None)
    _has_overrides: bool = PrivateAttr(default=False)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.train.prior is not None and self.train.prior not in self.priors:
            raise ValueError(f"train.prior {self.train.prior!r} is not among {list(self.priors)}")
        if all(prior.try_at for prior in self.priors.values()):
            raise ValueError("at least one of the priors must have no try_at")
        if unknown := [name for name in self.data.near if name not in self.data.ood]:
            raise ValueError(f"data.near names {unknown}, which data.ood lacks")
        return self

    def at(self, root: Path, has_overrides: bool = False) -> Self:
        """The same settings for the workspace in the folder `root`."""
        config = self.model_copy()
        config._root, config._has_overrides = root.absolute(), has_overrides
        return config

    def nested_at(self, root: Path) -> Self:
        """For a workspace inside this one, which reads this one's detector files."""
        config = self.at(root)
        config._outer_root = self.code_root
        return config

    @property
    def code_root(self) -> Path:
        """The folder that the paths of the user's detector files start from."""
        return self._outer_root or self._root

    @property
    def has_overrides(self) -> bool:
        """Whether `--set` changed these settings. Outputs that they do not list are then kept."""
        return self._has_overrides

    @property
    def workspace(self) -> Workspace:
        return Workspace(self._root)

    def path(self, text: str) -> Path:
        """A path from the settings. Relative ones start at the workspace."""
        return self._root / text

    @property
    def source_paths(self) -> dict[str, list[str]]:
        """The paths of each source: `train`, `test` and `ood-NAME`."""
        ood = ((f"ood-{name}", path) for name, path in self.data.ood.items())
        return {
            name: [paths] if isinstance(paths, str) else list(dict.fromkeys(paths))
            for name, paths in (*self.data.id.items(), *ood)
        }

    @property
    def sources(self) -> dict[str, str]:
        """Each source's paths as one text, for messages."""
        return {name: " + ".join(paths) for name, paths in self.source_paths.items()}

    @property
    def splits(self) -> dict[str, str]:
        """The source of each split."""
        cut = ["train", "val", "calibration", "test"] if self.has_train else []
        given = {source: source for source in self.sources if source != "train"}
        return dict.fromkeys(cut, "train") | given

    @property
    def listed_detectors(self) -> list[DetectorName]:
        """Those that `score.detectors` names."""
        return parse_list(self.score.detectors or ())

    @property
    def bundled_detectors(self) -> list[DetectorName]:
        """Those that `bundle.detector` names."""
        text = self.bundle.detector
        return [] if text == "auto" else [name for _, name in parse_sum(text, self.networks)]

    @property
    def has_train(self) -> bool:
        return "train" in self.data.id

    @property
    def required_priors(self) -> list[str]:
        return [name for name, prior in self.priors.items() if not prior.try_at]

    @property
    def optional_priors(self) -> list[str]:
        """Those that may be tried. Which of them are depends on the level of `effort`."""
        tries = self.has_train and self.effort != "low"
        return [name for name, prior in self.priors.items() if tries and prior.try_at]

    @property
    def named_networks(self) -> list[str]:
        """Those that other settings name. A prior among them is used, whether or not it helps."""
        text = self.bundle.detector
        named = [] if text == "auto" else [name for name, _ in parse_sum(text, self.networks)]
        return [*named, self.train.prior or "", self.train.trunk]

    @property
    def networks(self) -> list[str]:
        """The names that the settings ask for. `Catalog.networks` has those that the data allow."""
        trains = self.has_train and self.train.epochs != 0
        return [*self.priors, *dict.fromkeys(self.train.networks if trains else ())]

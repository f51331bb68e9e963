"""pytorch-ood's detectors on logits or features, behind our contract. They run on the CPU."""

import inspect
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pvit.detectors.base import Detector, Unsuitable
from pvit.detectors.reference import Reference
from pvit.errors import PvitError
from pvit.outputs import Head, Outputs

# The constructors' arguments that pvit fills in.
NETWORK_ARGUMENTS = {"model", "encoder"}
HEAD_ARGUMENTS = {"head", "w", "b"}
# With one class these give every row the same score, though they read no logits.
COMPARE_CLASSES = {"RMD"}


class PytorchOod(Detector):
    """Minus the score of `peer`, which is fitted on all training rows at once.

    The state is the head, and each of the peer's attributes that is a tensor or a number.
    """

    kind: ClassVar[Any]
    reads_logits: ClassVar[bool]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.arguments = settings
        self.head: Head | None = None
        self.peer: Any = None if self.needs_fit else self._build()

    @classmethod
    def setting_names(cls) -> list[str]:
        filled = NETWORK_ARGUMENTS | HEAD_ARGUMENTS
        parameters = inspect.signature(cls.kind).parameters.values()
        return [p.name for p in parameters if p.name not in filled and p.kind != p.VAR_KEYWORD]

    def score_rows(self, rows: Outputs) -> Tensor:
        if self.reads_logits:
            return -self.peer.predict_logits(rows.logits.cpu()).to(rows.logits.device)
        return -self.peer.predict_features(rows.features.cpu()).to(rows.logits.device)

    def fit(self, data: Outputs | Iterable[Outputs] | Reference, head: Head | None = None) -> Self:
        if not self.needs_fit:
            return self
        reference = data if isinstance(data, Reference) else Reference(data, head)
        first = reference.first
        if _takes_head(self.kind):
            self.head = Head(*(part.cpu() for part in self.head_of(reference)))
        self.peer = self._build()
        if self.kind.requires_fit:
            rows = Outputs.concatenate(block.to("cpu") for block in reference.blocks())
            labels = rows.labels if rows.logits.shape[1] > 1 else torch.zeros(len(rows)).long()
            if labels is None or labels.min() < 0:
                raise Unsuitable(f"{self.name} needs a label for every training row.")
            if self.reads_logits:
                self.peer.fit_logits(rows.logits, labels)
            else:
                self.peer.fit_features(rows.features, labels)
        self.columns = torch.tensor([first.features.shape[1], first.logits.shape[1]])
        return self

    def state(self) -> dict[str, Tensor]:
        state = super().state()
        if self.head is not None:
            state |= {f"head.{key}": part for key, part in self.head._asdict().items()}
        for key, value in vars(self.peer).items() if self.needs_fit else ():
            if isinstance(value, Tensor):
                state[f"tensor.{key}"] = value
            elif isinstance(value, nn.ParameterDict):
                state |= {f"entry.{key}.{inner}": each for inner, each in value.items()}
            elif isinstance(value, int | float):
                kind = torch.float64 if isinstance(value, float) else None
                state[f"number.{key}"] = torch.tensor(value, dtype=kind)
            elif not (value is None or isinstance(value, str) or callable(value)):
                raise PvitError(
                    f"{self.name} cannot go into a bundle, which holds only tensors: it keeps an "
                    f"object of the class {type(value).__name__}. Choose another bundle.detector."
                )
        return {key: tensor.detach().contiguous().clone() for key, tensor in state.items()}

    def load_state(self, state: Mapping[str, Tensor]) -> Self:
        super().load_state({key: tensor for key, tensor in state.items() if "." not in key})
        if _takes_head(self.kind):
            self.head = Head(state["head.weight"], state["head.bias"])
        self.peer = self._build()
        attributes = vars(self.peer)
        for key, tensor in state.items():
            match key.split("."):
                case ["tensor", name]:
                    attributes[name] = tensor
                case ["number", name]:
                    attributes[name] = tensor.item()
                case ["entry", name, inner]:
                    attributes[name][inner] = nn.Parameter(tensor, requires_grad=False)
        return self

    def _build(self) -> Any:
        filled: dict[str, Any] = dict.fromkeys(NETWORK_ARGUMENTS)
        if self.head is not None:
            weight, bias = self.head
            layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
            filled |= {"head": layer.requires_grad_(False), "w": weight, "b": bias}
        wanted = inspect.signature(self.kind).parameters
        return self.kind(**{k: v for k, v in filled.items() if k in wanted}, **self.arguments)


def _takes_head(kind: type) -> bool:
    return not HEAD_ARGUMENTS.isdisjoint(inspect.signature(kind).parameters)


def adapter(name: str) -> type[Detector]:
    """The class for `pytorch_ood.detector.NAME`. No other part of that package can be named."""
    if not find_spec("pytorch_ood"):
        raise PvitError(f"pytorch-ood:{name} needs pvit's `pytorch-ood` extra: install it.")
    from pytorch_ood import api, detector

    kinds: dict[str, Any] = {
        key: kind
        for key, kind in vars(detector).items()
        if isinstance(kind, type) and issubclass(kind, api.LogitsDetector | api.FeaturesDetector)
    }
    if name not in kinds:
        raise PvitError(
            f"pytorch-ood has no detector {name!r} that works on logits or features. "
            f"It has: {', '.join(sorted(kinds))}."
        )
    kind = kinds[name]
    reads_logits, takes_head = issubclass(kind, api.LogitsDetector), _takes_head(kind)
    attributes = {
        "kind": kind,
        "reads_logits": reads_logits,
        "needs_fit": kind.requires_fit or takes_head,
        "needs_classes": reads_logits or takes_head or name in COMPARE_CLASSES,
    }
    return type(name, (PytorchOod,), attributes)

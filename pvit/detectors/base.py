"""What every detector is: settings, fitted tensors, and one confidence a row."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pvit.detectors.numerics import to_float64
from pvit.detectors.projection import Projection
from pvit.detectors.reference import Reference, check_shapes
from pvit.detectors.statistics import Statistic
from pvit.errors import PvitError
from pvit.outputs import Head, Outputs

BLOCK_ROWS = 512
PROJECTION_KEYS = ("projection_sources", "projection_signs")


class Unsuitable(PvitError):
    """The detector's assumptions do not hold for these training rows."""


class Detector(nn.Module):
    """Gives one confidence a row: higher means more in-distribution.

    A subclass keeps each constructor argument as an attribute of the same name, and defines
    `forward` or `score_rows`. If it learns, it lists the statistics that it reads in `statistics`,
    and the tensors that `learn` returns in `fitted`. Those are kept as float32 buffers.
    If a statistic is `large`, both `learn` and `forward` get very wide features projected.

    In the formulas `z` is the feature, `l = Wz + b` the logits, `c = argmax l`,
    `E = logsumexp(l)`, and `m` the training mean of `z`.
    """

    name: ClassVar[str]
    needs_fit: ClassVar[bool] = False
    needs_prior: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False  # It reads the logits or the head, or compares classes.
    fitted: ClassVar[tuple[str, ...]] = ()
    statistics: ClassVar[tuple[type[Statistic], ...]] = ()

    columns: Tensor  # The numbers of features and of logits that the fit saw.
    projection_sources: Tensor | None
    projection_signs: Tensor

    def __init__(self) -> None:
        super().__init__()
        for key in (*self._state_keys(), *PROJECTION_KEYS):
            self.register_buffer(key, None)

    def __call__(
        self, logits: Tensor, features: Tensor, prior_logits: Tensor | None = None
    ) -> Tensor:
        return super().__call__(logits, self._project(features), prior_logits)

    def forward(
        self, logits: Tensor, features: Tensor, prior_logits: Tensor | None = None
    ) -> Tensor:
        """Scores (N,) of float32 rows, with no checks and no blocks: what ONNX export traces."""
        return self.score_rows(Outputs(logits, features, prior_logits))

    def score_rows(self, rows: Outputs) -> Tensor:
        """`forward`, with its three arguments as one."""
        raise NotImplementedError

    def learn(self, reference: Reference) -> dict[str, Tensor]:
        """The tensors named in `fitted`."""
        raise NotImplementedError

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {key: getattr(self, key) for key in self.setting_names()}

    @classmethod
    def setting_names(cls) -> list[str]:
        return list(inspect.signature(cls.__init__).parameters)[1:]

    @torch.no_grad()
    def fit(self, data: Outputs | Iterable[Outputs] | Reference, head: Head | None = None) -> Self:
        """Learn from training rows, forgetting any earlier fit. A `Reference` has its own head."""
        if not self.needs_fit:
            return self
        if isinstance(data, Reference) and head is not None and head is not data.head:
            raise PvitError("Give the head to the Reference, not to `fit` beside it.")
        reference = data if isinstance(data, Reference) else Reference(data, head)
        for key in self._state_keys():
            setattr(self, key, None)
        rows = reference.suited_to(self.statistics)
        rows.gather(self.statistics)
        first = reference.first
        device = first.features.device
        with torch.autocast(device.type, enabled=False):
            state = {key: tensor.float() for key, tensor in self.learn(rows).items()}
        if not all(tensor.sum().isfinite() for tensor in state.values()):
            raise PvitError(f"{self.name} can't be fitted: its inputs hold NaN or infinity.")
        columns = torch.tensor([first.features.shape[1], first.logits.shape[1]], device=device)
        if rows.projection is not None:
            state |= zip(PROJECTION_KEYS, rows.projection, strict=True)
        return self.load_state(state | {"columns": columns})

    def score(self, outputs: Outputs) -> Tensor:
        """Scores (N,) on the device of `outputs`, computed in blocks on the detector's device."""
        self.check(outputs)
        return self.in_blocks(outputs, self.forward)

    def state(self) -> dict[str, Tensor]:
        """Copies of the fitted tensors, which share no memory, as safetensors demands."""
        self._check_fitted()
        return {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in self.state_dict().items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> Self:
        """Take the tensors that `state` gave on a detector with the same settings."""
        if set(state) not in ({*self._state_keys()}, {*self._state_keys(), *PROJECTION_KEYS}):
            raise PvitError(
                f"{self.name} keeps the tensors {sorted(self._state_keys())}, "
                f"but was given {sorted(state)}."
            )
        for key in PROJECTION_KEYS:
            setattr(self, key, None)
        for key, tensor in state.items():
            setattr(self, key, tensor.contiguous())
        return self

    def check(self, outputs: Outputs) -> None:
        """Raise unless these rows can be scored."""
        self._check_fitted()
        check_shapes(outputs)
        if self.needs_fit:
            width, classes = self.columns.tolist()
            if (outputs.features.shape[1], outputs.logits.shape[1]) != (width, classes):
                raise PvitError(
                    f"{self.name} was fitted on features of width {width} and {classes} classes, "
                    f"but got width {outputs.features.shape[1]} and {outputs.logits.shape[1]}."
                )
        prior = outputs.prior_logits
        if self.needs_prior and (prior is None or prior.shape != outputs.logits.shape):
            raise PvitError(f"{self.name} needs `prior_logits`, of the same shape as `logits`.")

    @torch.no_grad()
    def in_blocks(self, outputs: Outputs, function: Callable[..., Tensor]) -> Tensor:
        """Join `function(logits, features, prior_logits)` over float32 blocks of the rows."""
        home = outputs.logits.device
        device = self.columns.device if self.needs_fit else home
        arrays = [outputs.logits, outputs.features]
        if self.needs_prior and outputs.prior_logits is not None:
            arrays.append(outputs.prior_logits)
        parts = []
        with torch.autocast(device.type, enabled=False):
            for block in zip(*(array.split(BLOCK_ROWS) for array in arrays), strict=True):
                logits, features, *prior = (array.to(device, torch.float32) for array in block)
                parts.append(function(logits, self._project(features), *prior))
        scores = torch.cat(parts)
        return to_float64((scores.float() if home.type == "mps" else scores).to(home))

    def head_of(self, reference: Reference) -> Head:
        """A float32 copy of the reference's head, on the device of its rows."""
        if reference.head is None:
            raise Unsuitable(f"{self.name} needs the classifier's linear head.")
        first = reference.first
        weight, bias = (
            torch.as_tensor(part).detach().to(first.features, copy=True) for part in reference.head
        )
        shape = (first.logits.shape[1], first.features.shape[1])
        if weight.shape != shape or bias.shape != shape[:1]:
            raise PvitError(
                f"These rows need a head with weight {shape} and bias {shape[:1]}, "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}."
            )
        return Head(weight, bias)

    def require(self, condition: bool, rule: str) -> None:
        """Refuse a setting that breaks its rule."""
        if not condition:
            raise PvitError(f"{self.name}: {rule}.")

    def _project(self, features: Tensor) -> Tensor:
        if self.projection_sources is None:
            return features
        return Projection(self.projection_sources, self.projection_signs)(features)

    def _state_keys(self) -> tuple[str, ...]:
        return ("columns", *self.fitted) if self.needs_fit else ()

    def _check_fitted(self) -> None:
        if self.needs_fit and self.columns is None:
            raise PvitError(f"{self.name} is not fitted. Call `fit` with training rows first.")

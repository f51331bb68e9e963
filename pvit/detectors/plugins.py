"""Detectors whose code is not pvit's: their errors are kept short, and their state is checked."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pvit.detectors.base import Detector
from pvit.detectors.numerics import to_float64
from pvit.detectors.reference import Reference
from pvit.errors import PvitError, is_gpu_full
from pvit.outputs import Head, Outputs

PROBE = "probe."
PROBE_ROWS = 16


@contextmanager
def short_errors(subject: str, files: Iterable[str]) -> Iterator[None]:
    """Turn an error into one line, which gives the last line that ran in one of `files`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, PvitError) or (isinstance(error, RuntimeError) and is_gpu_full(error)):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        where = f" at line {frames[-1].lineno}" if frames else ""
        cause = str(error).strip().partition("\n")[0]
        raise PvitError(f"{subject} failed{where}: {type(error).__name__}: {cause}") from error


def class_in_file(path: Path, name: str) -> Any:
    """Run the user's file. It can import the modules that lie beside it."""
    if not path.is_file():
        raise PvitError(f"The detector file {path} does not exist.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with short_errors(str(path), [str(path)]):
        names = runpy.run_path(str(path))
    if name not in names:
        raise PvitError(f"{path} defines no {name}.")
    return names[name]


class Plugin(Detector):
    """Wraps the class that computes the scores, as its first base class; see `as_plugin`.

    With a `probe`, the state also holds a few rows and their scores. Loading scores them again, so
    a threshold is never used with code that has come to compute something else.
    """

    files: ClassVar[set[str]]
    """The source files of that class."""

    def __init__(self, /, **settings: Any) -> None:
        with short_errors(self.name, self.files):
            super().__init__(**settings)
        if not hasattr(self, "training"):
            raise PvitError(f"The constructor of {self.name} must call super().__init__().")
        self.eval()
        self._given = settings
        self.probe: Outputs | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self._given)

    def fit(self, data: Outputs | Iterable[Outputs] | Reference, head: Head | None = None) -> Self:
        with short_errors(self.name, self.files):
            return super().fit(data, head)

    def forward(
        self, logits: Tensor, features: Tensor, prior_logits: Tensor | None = None
    ) -> Tensor:
        # It gets copies, since other detectors read the same rows after it.
        prior = None if prior_logits is None else prior_logits.clone()
        with short_errors(self.name, self.files):
            scores = super().forward(logits.clone(), features.clone(), prior)
        if not isinstance(scores, Tensor) or scores.shape != logits.shape[:1]:
            got = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores)
            raise PvitError(f"{self.name} must return a tensor of shape (rows,), not {got}.")
        return to_float64(scores)

    def keep_probe(self, rows: Outputs) -> None:
        self.probe = Outputs(rows.logits, rows.features, rows.prior_logits)[:PROBE_ROWS]
        self.probe = self.probe.map(lambda array: array.to("cpu", torch.float32, copy=True))

    def state(self) -> dict[str, Tensor]:
        """Refuses a detector that would not score the same once it is loaded."""
        state = super().state()
        if self.probe is not None:
            arrays = self.probe.arrays() | {"scores": self.score(self.probe)}
            state |= {PROBE + key: array.contiguous().clone() for key, array in arrays.items()}
        try:
            type(self)(**self.settings).load_state(state)
        except PvitError as error:
            raise PvitError(
                f"{self.name} cannot be saved, since a copy of it scores differently. A score may "
                "depend only on its own row, the settings and the tensors in `fitted`."
            ) from error
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> Self:
        probe = {k.removeprefix(PROBE): v for k, v in state.items() if k.startswith(PROBE)}
        with short_errors(self.name, self.files):
            super().load_state({k: v for k, v in state.items() if not k.startswith(PROBE)})
            if probe:
                self._check_probe(probe.pop("scores"), Outputs(**probe))
        return self

    def _check_probe(self, expected: Tensor, rows: Outputs) -> None:
        # Scoring only half of the rows also shows whether a score depends on the others.
        half = (len(rows) + 1) // 2
        margin = 0.01 * float(expected.std(correction=0))
        if not torch.allclose(self.score(rows[:half]), expected[:half], rtol=1e-4, atol=margin):
            raise PvitError(
                f"{self.name} does not score as it did when the bundle was made. Use the same "
                "code as then, or make the bundle again."
            )
        self.probe = rows


def as_plugin(kind: Any, name: str) -> type[Plugin]:
    """A subclass of both `Plugin` and `kind`, which is called `name` in messages."""
    if not (isinstance(kind, type) and issubclass(kind, Detector)):
        raise PvitError(f"{name} must be a subclass of pvit.detectors.Detector.")
    if kind.forward is Detector.forward and kind.score_rows is Detector.score_rows:
        raise PvitError(f"{name} must define forward(self, logits, features, prior_logits=None).")
    if (kind.learn is not Detector.learn or kind.fitted) and not kind.needs_fit:
        raise PvitError(f"{name} has `learn` or `fitted`, so it must set needs_fit = True.")
    ours = Path(__file__).parent
    codes = (each.__code__ for _, each in inspect.getmembers(kind, inspect.isfunction))
    files = {code.co_filename for code in codes if code.co_name in vars(kind)}
    own = {file for file in files if Path(file).parent != ours}
    return type(kind.__name__, (Plugin, kind), {"name": name, "files": own})

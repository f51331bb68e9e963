"""The chosen and calibrated detector as a scikit-learn estimator, for embeddings."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from pvit.calibration import needed, p_values, threshold_rank
from pvit.errors import PvitError
from pvit.files import content_digest
from pvit.fitting.assembly import assemble
from pvit.fitting.auto import choose
from pvit.fitting.cut import Known, group_images, shuffle_key
from pvit.fitting.examples import one_each
from pvit.fitting.fitter import Fitter
from pvit.fitting.in_memory import cut_parts, head_for, outputs_by_split
from pvit.fitting.rows import NetworkRows, Rows
from pvit.fitting.splits import USUAL_SHARE, Splitter
from pvit.names import KNOWN
from pvit.networks.spec import NetworkSpec
from pvit.outputs import Outputs

NETWORK = "embeddings"
# The last block is filled up too, so that a row's score does not depend on the number of rows.
BLOCK_ROWS = 64


class EmbeddingDetector(OutlierMixin, BaseEstimator):
    """Tells new rows from the kinds that `fit` saw: `predict` gives 1 for known and -1 for unknown.

    It is for new rows. Those given to `fit` are all taken to be known, and most of them score
    higher than new ones would.

    Attributes:
        formula_: The detector that was chosen.
        offset_: The least score of a known row.
    """

    def __init__(
        self, false_alarm_rate: float = 0.05, detector: str = "auto", random_state: int = 0
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.detector = detector
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """`y` holds the rows' classes, if they have any. A group stays in one split."""
        features = validate_data(self, X, dtype=np.float32, ensure_min_samples=3)
        try:
            self._fit(features, y, groups)
        except PvitError as error:
            raise ValueError(str(error)) from None
        return self

    def fit_predict(self, X: Any, y: Any = None, **settings: Any) -> np.ndarray:
        """scikit-learn's own would drop `y`."""
        return self.fit(X, y, **settings).predict(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Higher means more like the known rows."""
        check_is_fitted(self)
        rows = torch.tensor(
            np.ascontiguousarray(validate_data(self, X, dtype=np.float32, reset=False))
        )
        padded = torch.cat([rows, rows[:1].expand(-len(rows) % BLOCK_ROWS, -1)])
        blocks = (Outputs(self.head_(block), block) for block in padded.split(BLOCK_ROWS))
        return torch.cat([self.detector_.score({NETWORK: b}) for b in blocks])[: len(rows)].numpy()

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an unknown row."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def p_values(self, X: Any) -> np.ndarray:
        """About the share of known rows that score as low as each row, or lower."""
        scores = torch.from_numpy(self.score_samples(X))
        return p_values(self.calibration_, scores).numpy()

    def _fit(self, X: np.ndarray, y: Any, groups: Any) -> None:
        seed, none = self.random_state or 0, [None] * len(X)
        labels = [KNOWN] * len(X) if y is None else one_each(np.asarray(y), len(X), "labels")
        if None in labels:
            raise PvitError(
                "Some labels are missing or -1. Give only known rows, with a class each."
            )
        names = none if groups is None else one_each(groups, len(X), "groups")
        known = [
            Known(content_digest(row.tobytes()), str(label), None if name is None else str(name))
            for row, label, name in zip(X, labels, names, strict=True)
        ]
        order = sorted(range(len(X)), key=lambda row: shuffle_key(seed, known[row].digest))
        known, features = [known[row] for row in order], torch.from_numpy(X[order])
        classes, truth = np.unique([str(each.label) for each in known], return_inverse=True)
        found, blank = group_images(known, None)
        # scikit-learn expects a fit to succeed on a handful of rows.
        spare = len(set(found)) - len(classes) - 1
        rate = self.false_alarm_rate if spare >= needed(self.false_alarm_rate) else 0.5
        splitter = Splitter({"calibration": None, "val": USUAL_SHARE}, rate, seed)
        parts = cut_parts(known, found, blank, splitter)
        self.head_ = head_for(features, truth, parts, len(classes))
        spec = NetworkSpec.model_construct(classes=classes.tolist())  # type: ignore[call-arg]
        network = NetworkRows(
            spec, self.head_, outputs_by_split(features, self.head_, truth, parts)
        )
        splits = {name: part.rows(truth) for name, part in parts.items()}
        fitter = Fitter(Rows(spec.classes, splits, {NETWORK: network}, NETWORK))
        choice = choose(
            fitter, self.detector if self.detector == "auto" else f"{NETWORK}/{self.detector}", seed
        )
        _, self.detector_, self.calibration_, *_ = assemble(fitter, choice, rate, seed)
        self.formula_ = choice.formula.replace(f"{NETWORK}/", "")
        if len(self.calibration_) >= needed(self.false_alarm_rate):
            rank = threshold_rank(self.false_alarm_rate, len(self.calibration_))
            self.offset_ = float(self.calibration_[rank - 1])
        else:
            self.offset_ = float(np.finfo(np.float32).min)
            warnings.warn(
                f"{len(X)} rows are too few for a false-alarm rate of {self.false_alarm_rate:g}, "
                "so no row will be called unknown.",
                stacklevel=3,
            )

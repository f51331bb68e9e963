"""Find the images that a classifier should not be trusted on.

`pvit.fit(images)` makes a detector, and `pvit.load(path)` opens one.
torch is imported on the first use of a name.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pvit.errors import PvitError

__all__ = [
    "Bundle",
    "Detection",
    "EmbeddingDetector",
    "Head",
    "Outputs",
    "PvitError",
    "Scan",
    "fit",
    "load",
]
_MODULES = {
    "Bundle": "pvit.bundle.detecting",
    "Detection": "pvit.bundle.results",
    "EmbeddingDetector": "pvit.fitting.estimator",
    "Head": "pvit.outputs",
    "Outputs": "pvit.outputs",
    "Scan": "pvit.bundle.scanning",
    "fit": "pvit.fitting.from_images",
    "load": "pvit.bundle.loading",
}

if TYPE_CHECKING:
    from pvit.bundle.detecting import Bundle
    from pvit.bundle.loading import load
    from pvit.bundle.results import Detection
    from pvit.bundle.scanning import Scan
    from pvit.fitting.estimator import EmbeddingDetector
    from pvit.fitting.from_images import fit
    from pvit.outputs import Head, Outputs
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'pvit' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

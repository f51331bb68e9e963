"""Find the images that a classifier should not be trusted on.

`pvit.load(path).detect(images)` is the way in. torch is imported on the first use of a name.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pvit.errors import PvitError

__all__ = ["Bundle", "Detection", "Head", "Outputs", "PvitError", "load"]

if TYPE_CHECKING:
    from pvit.bundle import Bundle, Detection, load
    from pvit.outputs import Head, Outputs
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'pvit' has no attribute {name!r}")
        home = "pvit.outputs" if name in ("Head", "Outputs") else "pvit.bundle"
        return getattr(import_module(home), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

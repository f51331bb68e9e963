"""Progress bars on standard error, with the rate and the time left."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    label: str,
    items: Iterable[Any] | None = None,
    total: int | None = None,
    unit: str = "images",
    initial: int = 0,
) -> tqdm:
    """A bar that is hidden for short work, updates seldom in logs, and shows on rank 0 only."""
    return tqdm(
        items,
        desc=label,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=30,
        disable=os.environ.get("RANK", "0") != "0",
    )

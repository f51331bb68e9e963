"""The errors of GPUs that the test machine may lack."""

from functools import partial

import pytest
import torch

FULL = {
    "cuda": torch.OutOfMemoryError,
    "mps": partial(RuntimeError, "MPS backend out of memory (MPS allocated: 17.9 GB)."),
}
full_gpus = pytest.mark.parametrize("fault", FULL.values(), ids=list(FULL))

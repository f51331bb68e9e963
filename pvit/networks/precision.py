"""True float32 on CUDA, where PyTorch by default rounds the inputs of convolutions to TF32."""

import threading
from typing import Any

import torch

CUDNN: Any = torch.backends.cudnn


class _WithoutTF32:
    """The setting is the whole process's, so the last thread to leave puts the caller's back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._before = ""

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before = CUDNN.conv.fp32_precision
                CUDNN.conv.fp32_precision = "ieee"
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                CUDNN.conv.fp32_precision = self._before


WITHOUT_TF32 = _WithoutTF32()

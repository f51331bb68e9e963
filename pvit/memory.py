"""Tell a full GPU from other errors, without loading torch."""

# MPS raises a plain RuntimeError, with the second text for one tensor that is too large.
_TEXTS = ("out of memory", "Invalid buffer size")


def is_gpu_full(error: BaseException) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or any(text in str(error) for text in _TEXTS)

"""Errors that the user can fix. The command line prints these without a traceback."""


class PvitError(Exception):
    """Bad input, a bad setting or a damaged file. The message names the cause."""


def is_gpu_full(error: BaseException) -> bool:
    """It needs no torch. MPS raises a plain RuntimeError, with the second text for one tensor."""
    texts = ("out of memory", "Invalid buffer size")
    return type(error).__name__ == "OutOfMemoryError" or any(text in str(error) for text in texts)

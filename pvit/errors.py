"""Faults that the user can mend. The command line prints these without a traceback."""


class PvitError(Exception):
    """Bad input, a bad setting or a damaged file. The message names the cause."""

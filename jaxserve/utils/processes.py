"""Ties the life of a child process to its parent's."""

import ctypes
import signal
import sys

SET_PARENT_DEATH_SIGNAL = 1


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends. On other systems it does nothing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)

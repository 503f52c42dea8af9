"""Keeps a step's memory for the next step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_NEVER, _LARGEST_MMAP_THRESHOLD = -1, 32 * 2**20


def keep_freed_memory() -> None:
    """Stops glibc's malloc from handing the top of its heap back to the system, for the whole process.

    A step on a CPU frees a gigabyte of activations, and faulting them in again takes up to a fifth of the next.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
        # That also stops this threshold from rising as it does by default, so start where it would end.
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)

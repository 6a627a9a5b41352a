"""Keeps glibc from holding on to freed XLA buffers beyond the budgets.

On the CPU backend, device memory comes from malloc, which keeps hundreds of megabytes of what is
freed. Reusing them saves page faults, so they are given back only when the budgets are at stake.
"""

import ctypes
import mmap
import platform
from pathlib import Path

from jinfinity.sizes import MiB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_STATM = Path("/proc/self/statm")
# The interpreter and the executables grow a little too, which is no reason to slow malloc down.
_TOLERANCE = 64 * MiB


class Heap:
    """Watches the process's resident size. It does nothing until `allow`, or without glibc."""

    def __init__(self) -> None:
        is_glibc = platform.libc_ver()[0] == "glibc" and _STATM.exists()
        self._libc = ctypes.CDLL(None) if is_glibc else None
        self._ceiling: int | None = None

    def allow(self, nbytes: int) -> None:
        """Lets the process grow by `nbytes` from what it really uses now."""
        if self._libc:
            self._libc.malloc_trim(0)
            self._ceiling = _resident_bytes() + nbytes

    def make_room(self, nbytes: int) -> None:
        """Call it before `nbytes` are allocated."""
        if not self._libc or self._ceiling is None or _resident_bytes() + nbytes <= self._ceiling:
            return
        self._libc.malloc_trim(0)
        if _resident_bytes() + nbytes > self._ceiling + _TOLERANCE:
            # Trimming misses the top of each thread's arena. Only these settings reach that, at
            # the price of a page fault for every new page of every large array in the process.
            self._libc.mallopt(_M_MMAP_THRESHOLD, MiB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, MiB)


def _resident_bytes() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE

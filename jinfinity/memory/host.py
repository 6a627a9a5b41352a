"""Host memory that goes back to the system as soon as it is dropped."""

import contextlib
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int) -> np.ndarray:
    """Private, page-aligned zero bytes. A page takes memory only once it is touched."""
    # Huge pages make direct I/O and the update cheaper, where the system has them. Linux starts a
    # mapping on one only if its length is a multiple of theirs.
    pages = mmap.mmap(-1, (nbytes // _HUGE_PAGE + 1) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    pages.resize(max(nbytes, 1))
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)

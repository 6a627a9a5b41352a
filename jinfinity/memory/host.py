"""Host memory that goes back to the system as soon as it is dropped."""

import contextlib
import mmap

import numpy as np


def allocate(nbytes: int) -> np.ndarray:
    """Private, page-aligned zero bytes. A page takes memory only once it is touched."""
    pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    # Huge pages make direct I/O and the update cheaper, where the system has them.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)

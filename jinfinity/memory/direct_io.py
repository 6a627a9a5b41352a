"""Reads and writes files with direct I/O (`O_DIRECT`), from several threads at once.

Direct I/O moves bytes between the disk and our own buffers, so the page cache takes no memory and
nothing is copied. In return, every address, file offset and length must be a multiple of `PAGE`.
`host.allocate` gives buffers that are aligned so.
"""

import contextlib
import errno
import fcntl
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from jinfinity.core import boxes
from jinfinity.memory.host import allocate
from jinfinity.memory.slots import PAGE, Slot

_O_DIRECT = getattr(os, "O_DIRECT", 0)


class IOThreads:
    """A pool of threads that work on one buffer together. With a `count` of 0, the caller works."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name) if count else None

    def run(
        self,
        action: Callable[..., None],
        arguments: Iterable[tuple[object, ...]],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Calls `action` with each tuple of `arguments`, and `meanwhile` on the calling thread.

        A failure is raised only when every call has ended, since they use the caller's buffer.
        """
        futures = []
        try:
            for each in arguments:
                if self._pool:
                    futures.append(self._pool.submit(action, *each))
                else:
                    action(*each)
            meanwhile()
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


def transfer(
    move: Callable[..., int],
    file: int,
    memory: np.ndarray,
    offset: int,
    needed: int | None = None,
    overflow: np.ndarray | None = None,
) -> bool:
    """Reads or writes `memory` at `offset` of a file. Returns False if the file ends too soon.

    Args:
        move: `os.preadv` or `os.pwritev`. It is called again if it moves only a part.
        needed: How many bytes are enough, if the rest of `memory` only pads it to whole pages.
        overflow: Bytes that continue `memory`, in the same request to the disk.
    """
    needed = memory.nbytes if needed is None else needed
    done = 0
    while done < needed:
        rest = [memory.view(np.uint8)[done:]]
        rest += () if overflow is None else [overflow[max(done - memory.nbytes, 0) :]]
        count = move(file, [x.data for x in rest if x.size], offset + done)
        done += count
        # Direct I/O stops inside a page only at the end of the file, and cannot go on from there.
        if done < needed and (count == 0 or (count % PAGE and _is_direct(file))):
            return False
    return True


def by_file(slot: Slot, memory: np.ndarray, start: int = 0) -> Iterator[tuple[np.ndarray, int]]:
    """Cuts `memory`, the slot's bytes from `start` on, at the edges of its files."""
    size, stop = slot.nbytes // slot.files, start + len(memory)
    edges = [start, *range(start // size * size + size, stop, size), stop]
    return ((memory[a - start : b - start], a) for a, b in itertools.pairwise(edges))


def read_box(
    read_bytes: Callable[[int, int], np.ndarray],
    stored: tuple[boxes.Shape, np.dtype],
    box: boxes.Box,
    into: np.ndarray,
    block_bytes: int,
) -> None:
    """Copies a box of a row-major array on disk, holding at most `block_bytes` at a time.

    Args:
        read_bytes: Returns the array's bytes, given an offset and a length.
        stored: The array's shape and dtype.
    """
    shape, dtype = stored
    for block, wanted in _row_blocks(shape, box, block_bytes // dtype.itemsize):
        first, stop = span(block, strides(shape, dtype), dtype)
        values = read_bytes(first, stop - first).view(dtype).reshape(boxes.extents(block))
        boxes.view_of(into, wanted, box)[...] = boxes.view_of(values, wanted, block)


def runs(
    stored: tuple[boxes.Shape, np.dtype], box: boxes.Box, block_bytes: int
) -> Iterator[tuple[boxes.Box, int, int]]:
    """Cuts a box of a row-major array into parts that have an element in every page they span.

    Yields each part, with the offsets at which its bytes start and stop.
    """
    shape, dtype = stored
    steps = strides(shape, dtype)
    for _, wanted in _row_blocks(shape, box, block_bytes // dtype.itemsize):
        elements = boxes.volume(wanted)
        for axis in range(len(shape)):
            first, stop = span(wanted[axis + 1 :], steps[axis + 1 :], dtype)
            if boxes.extents(wanted)[axis] > 1 and steps[axis] - (stop - first) >= PAGE:
                elements = boxes.volume(wanted[axis + 1 :])
        for part in boxes.blocks(wanted, elements):
            yield part, *span(part, steps, dtype)


def strides(shape: boxes.Shape, dtype: np.dtype) -> list[int]:
    """The bytes between neighbours on each axis of a row-major array."""
    return [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]


def _row_blocks(
    shape: boxes.Shape, box: boxes.Box, elements: int
) -> Iterator[tuple[boxes.Box, boxes.Box]]:
    """Covers a box with contiguous blocks. Yields each one with its part of the box."""
    # Whole rows are contiguous in the file: one long read is faster than one for each row.
    for block in boxes.blocks((*box[:1], *boxes.whole(shape[1:])), elements):
        if (wanted := boxes.intersect(block, box)) is not None:
            yield block, wanted


def span(box: boxes.Box, steps: list[int], dtype: np.dtype) -> tuple[int, int]:
    """The offsets at which a box's first element starts and its last one stops."""
    first = sum(start * step for (start, _), step in zip(box, steps, strict=True))
    last = sum((stop - 1) * step for (_, stop), step in zip(box, steps, strict=True))
    return first, last + dtype.itemsize


def open_for_reading(path: Path, *, is_direct: bool) -> int:
    """Opens a file, for direct I/O if that is asked for and its file system allows it."""
    if is_direct:
        with contextlib.suppress(OSError):
            return os.open(path, os.O_RDONLY | _O_DIRECT)
    return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def opened(path: Path, flags: int, *, is_direct: bool = True) -> Iterator[int]:
    """Opens a file with `os.open`'s flags. It fails if direct I/O is asked for and refused."""
    file = os.open(path, flags | (_O_DIRECT if is_direct else 0), 0o600)
    try:
        yield file
    finally:
        os.close(file)


def allows_direct(directory: Path) -> bool:
    """Whether the file system of a private directory accepts a direct write."""
    probe = directory / "probe"
    try:
        with opened(probe, os.O_WRONLY | os.O_CREAT) as file:
            os.pwritev(file, [allocate(PAGE).data], 0)
    except OSError as error:
        return bool(_O_DIRECT) and error.errno not in (errno.EINVAL, errno.EOPNOTSUPP)
    finally:
        probe.unlink(missing_ok=True)
    return bool(_O_DIRECT)


def _is_direct(file: int) -> bool:
    return bool(fcntl.fcntl(file, fcntl.F_GETFL) & _O_DIRECT)

"""The store for weights that never change: it reads them from the user's own files or arrays."""

from collections.abc import Mapping

import numpy as np

from jinfinity.core.boxes import Box, BoxedArray, outside
from jinfinity.memory.direct_io import IOThreads
from jinfinity.memory.slots import FILE_BYTES, Entry, Slot

_THREADS = 4


class InPlaceStore:
    """A `SlotStore` with no files of its own, which reads each leaf from `sources[leaf]`."""

    is_prefilled = True

    def __init__(self, sources: Mapping[int, BoxedArray], *, is_direct: bool) -> None:
        self._sources = sources
        self._is_direct = is_direct
        self._threads = IOThreads(_THREADS, "jinfinity-file")

    def create(self, slot: Slot) -> None:
        """Does nothing, since the sources hold every slot already."""

    def read(self, slot: Slot, memory: np.ndarray) -> None:
        views = zip(slot.entries, slot.views(memory), strict=True)
        parts = ((x, *part) for x, view in views for part in x.parts(view, FILE_BYTES))
        self._threads.run(self._read, parts)

    def read_box(self, slot: Slot, entry: Entry, shard: int, box: Box, into: np.ndarray) -> None:
        self._read(entry, outside(box, entry.window.box), into)

    def write(self, slot: Slot, memory: np.ndarray) -> None:
        """Does nothing. A slot that comes back from another tier still equals its sources."""

    def write_box(self, slot: Slot, entry: Entry, shard: int, box: Box, values: np.ndarray) -> None:
        raise NotImplementedError("the sources belong to the user")

    def remove(self, slot: Slot) -> None:
        """Does nothing, since the sources belong to the user."""

    def close(self) -> None:
        self._threads.close()

    def _read(self, entry: Entry, box: Box, target: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            self._sources[entry.window.leaf].read_into(box, target, is_direct=self._is_direct)

"""The unit that a tier stores: several boxes packed into one run of bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jinfinity.config import Tier
from jinfinity.layout import Window, extents, volume
from jinfinity.sizes import MiB

PAGE = 4096
"""What direct I/O needs of addresses, offsets and lengths."""

FILE_BYTES = 8 * MiB
"""On disk, a slot is equal files of at most this size, which are read and written in parallel."""

# XLA's CPU backend uses an array in place only at this alignment.
_ALIGNMENT = 64


class Entry(NamedTuple):
    window: Window
    dtype: Any
    offset: int

    @property
    def nbytes(self) -> int:
        return volume(self.window.box) * int(self.dtype.itemsize)


@dataclass(frozen=True)
class Slot:
    """Boxes that always move together.

    Attributes:
        nbytes: Its size in host memory and on disk: whole pages for each of its `files`.
        payload: Its size on the device, where each entry is an array of its own.
    """

    name: str
    entries: tuple[Entry, ...] = field(repr=False)
    nbytes: int
    payload: int
    files: int

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def views(self, memory: np.ndarray) -> list[np.ndarray]:
        """Its entries as arrays that share the bytes in `memory`."""
        return [
            np.ndarray(extents(entry.window.box), entry.dtype, memory, entry.offset)
            for entry in self.entries
        ]


def pack(name: str, boxes: Iterable[tuple[Window, Any]]) -> Slot:
    """A slot for windows of the given dtypes."""
    entries, end = [], 0
    for window, dtype in boxes:
        entries.append(Entry(window, dtype, round_up(end, _ALIGNMENT)))
        end = entries[-1].offset + entries[-1].nbytes
    files = max(-(-end // FILE_BYTES), 1)
    payload = sum(entry.nbytes for entry in entries)
    return Slot(name, tuple(entries), round_up(max(end, 1), files * PAGE), payload, files)


def stored_bytes(tiers: Mapping[Slot, Tier], tier: Tier) -> int:
    """What the slots in one tier take there."""
    slots = (slot for slot, where in tiers.items() if where == tier)
    return sum(slot.payload if tier == "device" else slot.nbytes for slot in slots)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

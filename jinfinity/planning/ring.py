"""Gives buffers their addresses in the host pool, ahead of time.

Addresses advance around a ring, so a buffer takes the place of those that were needed longest ago,
and reads can run as far ahead as the pool is large. A released buffer stays valid until the ring
comes round, which saves reading it again.
"""

import bisect
from collections import Counter

from jinfinity.memory.slots import Slot
from jinfinity.planning.actions import Buffer


class PoolTooSmallError(Exception):
    """No gap between the buffers in use is large enough."""


class Ring:
    def __init__(self, size: int) -> None:
        self._size = size
        self._cursor = 0
        self._buffers: list[Buffer] = []
        self._by_slot: dict[Slot, Buffer] = {}
        self._holds: Counter[Buffer] = Counter()
        self._held_bytes = 0
        self.peak_bytes = 0
        """The most that was ever held at once."""

    def find(self, slot: Slot) -> Buffer | None:
        return self._by_slot.get(slot)

    def place(self, slot: Slot) -> tuple[Buffer, list[Buffer]]:
        """A new buffer, and those that it pushes out."""
        start, has_wrapped = self._cursor, False
        while True:
            if start + slot.nbytes > self._size:
                if has_wrapped:
                    raise PoolTooSmallError
                start, has_wrapped = 0, True
                continue
            first = bisect.bisect_right(self._buffers, start, key=lambda x: x.end)
            last = bisect.bisect_left(self._buffers, start + slot.nbytes, key=lambda x: x.offset)
            evicted = self._buffers[first:last]
            if not (held := [buffer for buffer in evicted if self._holds[buffer]]):
                break
            start = held[-1].end
        for old in evicted:
            del self._by_slot[old.slot]
        buffer = self._by_slot[slot] = Buffer(slot, start)
        self._buffers[first:last] = [buffer]
        self._cursor = buffer.end
        return buffer, evicted

    def hold(self, buffer: Buffer) -> None:
        self._holds[buffer] += 1
        if self._holds[buffer] == 1:
            self._held_bytes += buffer.slot.nbytes
            self.peak_bytes = max(self.peak_bytes, self._held_bytes)

    def release(self, buffer: Buffer) -> None:
        self._holds[buffer] -= 1
        if not self._holds[buffer]:
            self._held_bytes -= buffer.slot.nbytes

    def remaining(self) -> list[Buffer]:
        return list(self._buffers)

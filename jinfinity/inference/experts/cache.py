"""Keeps the experts that recent tokens used, on the device and on the host.

A missing expert is read into a spare buffer. It then takes the place of the layer's least recently
used one, whose buffer becomes a spare. So a read never waits for a slot, and a cache with no slots
is just the spares. An expert is in one tier only, so the two tiers' sizes add up.
"""

import collections
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np

from jinfinity.distributed.sharding import ShardedShape
from jinfinity.inference.experts.records import Matrices, StoredExperts
from jinfinity.inference.record_cache import RecordReader, SlotTable, usage_of
from jinfinity.inference.report import Usage
from jinfinity.memory.device import Links
from jinfinity.memory.host import allocate


class _Entry(NamedTuple):
    """An expert in memory. Its `buffer` is None if it is on the device."""

    matrices: Matrices
    buffer: np.ndarray | None


class _Layer:
    """One layer's part of the cache. At most `device_slots` of its entries are on the device."""

    def __init__(self) -> None:
        self.table = SlotTable(0)
        self.entries: dict[int, _Entry] = {}
        self.device_slots = 0

    def resize(self, device_slots: int, host_slots: int) -> None:
        room = {True: device_slots, False: host_slots}
        for slot in self.table.victims()[::-1]:
            if (expert := int(self.table.held[slot])) >= 0:
                is_on_device = self.entries[expert].buffer is None
                room[is_on_device] -= 1
                if room[is_on_device] < 0:
                    self.evict(slot)
        self.table.resize(device_slots + host_slots)
        self.device_slots = device_slots

    def evict(self, slot: int) -> np.ndarray | None:
        """Empties a slot, and returns the buffer that this frees, if any."""
        entry = self.entries.pop(int(self.table.held[slot]), None)
        self.table.assign(slot, -1)
        return entry.buffer if entry else None

    @property
    def has_device_room(self) -> bool:
        return sum(x.buffer is None for x in self.entries.values()) < self.device_slots


class ExpertCache:
    """The experts in memory, and the reads of the others. It starts with no slots.

    Args:
        spares: How many experts may be on their way from the disk.
    """

    def __init__(self, stored: StoredExperts, spares: int, device: jax.Device) -> None:
        self._stored = stored
        self._most_pending = spares
        self._spares: list[np.ndarray] = []
        self._layers = [_Layer() for _ in range(stored.layers)]
        self._links = Links([device])
        self._reader = RecordReader()

    @property
    def usage(self) -> Usage:
        return usage_of(self._reader, [layer.table for layer in self._layers])

    @property
    def slots(self) -> int:
        return sum(len(layer.table.held) for layer in self._layers)

    def reset(self) -> None:
        """Evicts everything, and takes the spares' memory, so that the heap's limit counts it."""
        self.resize(0, 0)
        self._spares = [self._spare() for _ in range(self._most_pending)]
        for buffer in self._spares:
            buffer.fill(0)

    def resize(self, device_bytes: int, host_bytes: int) -> None:
        """Shares out this much memory evenly among the layers, and evicts what no longer fits."""
        stored = self._stored
        on_device = device_bytes // stored.record_bytes
        in_all = on_device + host_bytes // stored.record_bytes
        for index, layer in enumerate(self._layers):
            device_slots, slots = (
                min((count + index) // stored.layers, stored.count) for count in (on_device, in_all)
            )
            layer.resize(device_slots, slots - device_slots)

    def fetch(self, index: int, wanted: np.ndarray) -> Iterator[tuple[int, Matrices]]:
        """Yields each expert of a layer that the mask `wanted` has, while later ones are read.

        Those that are cached come first. Matrices on the host are valid until the next is yielded.
        """
        layer = self._layers[index]
        missing = collections.deque(layer.table.look_up(wanted).tolist())
        if len(layer.table.held) == len(wanted) > len(layer.entries):
            # A layer that fits is read whole, so that no later token waits for the disk.
            missing += (x for x in np.flatnonzero(~wanted).tolist() if x not in layer.entries)
        pending: collections.deque[tuple[int, _Entry, list[Future[int]]]] = collections.deque()

        def start_reads() -> None:
            while missing and len(pending) < self._most_pending:
                expert, buffer = missing.popleft(), self._spare()
                matrices, reads = self._stored.reads(index, expert, buffer)
                pending.append((expert, _Entry(matrices, buffer), self._reader.start(reads)))

        start_reads()
        yield from ((x, entry.matrices) for x, entry in layer.entries.items() if wanted[x])
        while pending:
            expert, entry, reads = pending.popleft()
            self._reader.wait(reads)
            matrices, freed = self._admit(layer, expert, entry)
            if wanted[expert]:
                yield expert, matrices
            self._spares += (buffer for buffer in freed if buffer is not None)
            start_reads()

    def send(self, matrices: Matrices) -> Matrices:
        """Starts copying matrices from the host to the device."""
        shapes = [ShardedShape(x.shape, x.shape, None) for x in matrices]
        return Matrices(*self._links.put(matrices, shapes))

    def close(self) -> None:
        self._reader.close()
        self._stored.close()
        self.resize(0, 0)
        self._spares.clear()

    def _spare(self) -> np.ndarray:
        if self._spares:
            return self._spares.pop()
        self._links.register(buffer := allocate(self._stored.record_bytes))
        return buffer

    def _admit(
        self, layer: _Layer, expert: int, entry: _Entry
    ) -> tuple[Matrices, list[np.ndarray | None]]:
        """Caches a new expert. Returns its matrices, and the buffers to reuse after them."""
        if not len(layer.table.held):
            return entry.matrices, [entry.buffer]
        slot = layer.table.victims()[0]
        freed = [layer.evict(slot)]
        if layer.has_device_room:
            freed.append(entry.buffer)
            entry = _Entry(jax.block_until_ready(self.send(entry.matrices)), None)
        layer.table.assign(slot, expert)
        layer.entries[expert] = entry
        return entry.matrices, freed

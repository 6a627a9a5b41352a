"""Holds every slot in its tier, and the pool of buffers through which the disk is reached."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jinfinity.config import Tier
from jinfinity.layout import Box, blocks, extents, intersect, slices, volume, within
from jinfinity.memory import device as transfers
from jinfinity.memory.host import allocate
from jinfinity.memory.nvme import Nvme
from jinfinity.memory.slots import FILE_BYTES, PAGE, Entry, Slot, round_up, stored_bytes
from jinfinity.memory.swap import check_free

Source = Callable[[Entry, Box], Any]
"""Gives a box, in the leaf's coordinates, of what an entry starts as."""


class Tiers:
    """The three tiers. While anything runs, use only `arrays`, `memory`, `pool` and `nvme`."""

    def __init__(self, device: Any, nvme_dir: Path | None, nvme_io: str) -> None:
        self.device = device
        self.tiers: dict[Slot, Tier] = {}
        self.arrays: dict[Slot, list[Any]] = {}
        """For a slot on the device or the host, an array for each entry."""
        self.pool = allocate(0)
        self._memory: dict[Slot, np.ndarray] = {}
        self._nvme_dir, self._nvme_io = nvme_dir, nvme_io
        self._nvme: Nvme | None = None

    @property
    def nvme(self) -> Nvme:
        if self._nvme is None:
            assert self._nvme_dir is not None, "a plan uses the disk only if there is one"
            self._nvme = Nvme(self._nvme_dir, self._nvme_io)
        return self._nvme

    def memory(self, slot: Slot) -> np.ndarray:
        """The bytes of a slot on the host."""
        return self._memory[slot]

    def check_disk(self, wanted: Mapping[Slot, Tier]) -> None:
        if self._nvme_dir and (need := stored_bytes(wanted, "nvme")):
            check_free(self._nvme_dir, need, stored_bytes(self.tiers, "nvme"))

    def arrange(self, wanted: Mapping[Slot, Tier], pool_bytes: int) -> None:
        """Drops, moves and creates slots until they are as `wanted`. New ones hold nothing yet."""
        for slot in [slot for slot in self.tiers if slot not in wanted]:
            self._drop(slot)
        moving = [slot for slot, tier in self.tiers.items() if tier != wanted[slot]]
        if moving or len(self.pool) != pool_bytes:
            # A new pool is untouched, which leaves its room for the slot that is moving.
            self.pool = allocate(pool_bytes)
        # The host makes room before the device fills it, and the device before it is filled.
        for target in ("nvme", "host", "device"):
            for slot in (slot for slot in moving if wanted[slot] == target):
                self._move(slot, wanted[slot])
        for slot, tier in wanted.items():
            if slot not in self.tiers:
                self._create(slot, tier)

    def fill(self, slot: Slot, source: Source) -> None:
        """Gives a slot its first contents, asking `source` for a few megabytes at a time."""
        memory = self._memory[slot] if slot in self._memory else allocate(slot.nbytes)
        for entry, view in zip(slot.entries, slot.views(memory), strict=True):
            for box in blocks(entry.window.box, FILE_BYTES // entry.dtype.itemsize):
                # A weight too large for float16 becomes infinite, as it does in JAX.
                with np.errstate(over="ignore"):
                    view[slices(within(box, entry.window.box))] = np.asarray(source(entry, box))
        self._store(slot, memory)

    def read(self, slot: Slot, index: int, box: Box, into: np.ndarray) -> None:
        """Copies a box of one entry, counted from the entry's corner."""
        tier, entry = self.tiers[slot], slot.entries[index]
        if tier != "nvme":
            array = self.arrays[slot][index]
            into[...] = (transfers.view(array) if tier == "device" else array)[slices(box)]
            return
        shape, itemsize = extents(entry.window.box), entry.dtype.itemsize
        rows = (*box[:1], *((0, size) for size in shape[1:]))
        for block in blocks(rows, FILE_BYTES // itemsize):
            if (common := intersect(block, box)) is None:
                continue
            corner = np.ravel_multi_index([start for start, _ in block], shape) if shape else 0
            first, skip = divmod(entry.offset + int(corner) * itemsize, PAGE)
            memory = allocate(round_up(skip + volume(block) * itemsize, PAGE))
            self.nvme.read(slot, memory, first * PAGE)
            stored: np.ndarray = np.ndarray(extents(block), entry.dtype, memory, skip)
            into[slices(within(common, box))] = stored[slices(within(common, block))]

    def clear(self) -> None:
        """Gives back all memory and removes the swap files."""
        self.tiers.clear()
        self.arrays.clear()
        self._memory.clear()
        self.pool = allocate(0)
        if self._nvme is not None:
            self._nvme.close()
            self._nvme = None

    def _create(self, slot: Slot, tier: Tier) -> None:
        if tier == "nvme":
            self.nvme.create(slot)
        elif tier == "host":
            self._memory[slot] = allocate(slot.nbytes)
            self.arrays[slot] = slot.views(self._memory[slot])
        else:
            self.arrays[slot] = []
        self.tiers[slot] = tier

    def _drop(self, slot: Slot) -> None:
        if self.tiers.pop(slot) == "nvme":
            self.nvme.remove(slot)
        self.arrays.pop(slot, None)
        self._memory.pop(slot, None)

    def _store(self, slot: Slot, memory: np.ndarray) -> None:
        if self.tiers[slot] == "nvme":
            self.nvme.write(slot, memory)
        elif self.tiers[slot] == "device":
            # Nothing else holds `memory`, so the device may keep it.
            self.arrays[slot] = transfers.lend(slot.views(memory), self.device)
        else:
            self._memory[slot], self.arrays[slot] = memory, slot.views(memory)

    def _move(self, slot: Slot, target: Tier) -> None:
        memory = self._memory[slot] if slot in self._memory else allocate(slot.nbytes)
        if self.tiers[slot] == "nvme":
            self.nvme.read(slot, memory)
        elif self.tiers[slot] == "device":
            for view, array in zip(slot.views(memory), self.arrays[slot], strict=False):
                view[...] = transfers.view(array)
        self._drop(slot)
        self._create(slot, target)
        self._store(slot, memory)

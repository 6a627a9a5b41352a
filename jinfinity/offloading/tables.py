"""Keeps offloaded state as tables of bytes, in host memory as far as it fits and then on disk.

For AdamW, a table has a row for each leaf and a column for each moment. Rows are cut and packed
into parts of a few megabytes, so that a table on disk passes through small, fixed buffers.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from jinfinity.config import Config, nvme_dirs
from jinfinity.core.boxes import Window
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import format_size, format_sizes
from jinfinity.memory.direct_io import IOThreads
from jinfinity.memory.host import allocate
from jinfinity.memory.nvme import Nvme
from jinfinity.memory.slots import FILE_BYTES, PAGE, Entry, Slot, pack, round_up
from jinfinity.memory.store import SlotStore
from jinfinity.memory.swap import check_free, check_nvme_dirs

# One thread can read while another computes and the third writes.
_WORKERS = 3
_MOST_COLUMNS = 3

Table = list[tuple[Slot, ...]]
"""The parts of a table, each of which has one slot for each column."""


@dataclass
class BucketShard:
    """One device's shard of the state of one bucket.

    Attributes:
        version: Its number of updates. It is -1 during an update, and stays so if that fails.
        running: Its delayed update, which runs in the background.
        decays: For each leaf, the factor of weight decay that its pending update still lacks.
    """

    table: Table
    version: int = 0
    running: Future[None] | None = None
    decays: np.ndarray | float = 0


class StateTables:
    """Allocates tables within `host_memory`. Different threads may visit different tables.

    Attributes:
        room: The bytes of the host's budget that are still free.
    """

    def __init__(self, config: Config, host_memory: int) -> None:
        self._config = config
        self._budget = host_memory
        self.nvme_dirs = check_nvme_dirs(nvme_dirs(config))
        self._has_disk = bool(self.nvme_dirs) and config.optimizer_tier != "host"
        self.part_bytes = min(round_up(host_memory // 64 + 1, PAGE), FILE_BYTES)
        # Each worker buffers a part of every column, and its visitor may copy one more.
        buffers = _WORKERS * (_MOST_COLUMNS + 1) if self._has_disk else 1
        self._buffer_bytes = buffers * self.part_bytes
        self.room = host_memory - self._buffer_bytes
        self._memory: dict[Slot, np.ndarray] = {}
        self._written: set[Slot] = set()
        # Each slot is one file, so the thread that visits it can move it too.
        self._store: SlotStore = Nvme(self.nvme_dirs, config.nvme_io, threads=0)
        self._buffers = queue.SimpleQueue[np.ndarray]()
        for _ in range(_WORKERS if self._has_disk else 0):
            self._buffers.put(allocate(_MOST_COLUMNS * self.part_bytes))
        self._workers = IOThreads(_WORKERS, "jinfinity-offload")
        self._lock = threading.Lock()
        self._count = 0

    def check_fit(self, nbytes: int, transit_bytes: int, *, is_new: bool) -> None:
        """Raises `BudgetError` unless a state of `nbytes` fits, with `transit_bytes` to spare.

        If the state `is_new` it must fit beside the existing tables, and otherwise by itself.
        """
        held = self._budget - self._buffer_bytes - self.room if is_new else 0
        need = self._buffer_bytes + transit_bytes + (0 if self._has_disk else held + nbytes)
        if need > self._budget:
            # The buffers grow with the budget.
            ways = [f"Raise host_memory to {format_size(need * 5 // 4 + 16 * PAGE)}"]
            if not self._has_disk:
                ways.append("set nvme_dir and leave optimizer_tier at 'auto'")
            if held:
                ways.append(f"close it, to free the {format_size(held)} of its earlier inits")
            needed, budget = format_sizes(need, self._budget)
            raise BudgetError(
                f"The offloaded optimizer needs {needed} on the host, but host_memory "
                f"is {budget}. {', or '.join(ways)}."
            )
        if is_new and self._has_disk:
            room = self.room if self._config.optimizer_tier == "auto" else 0
            check_free(self.nvme_dirs, nbytes - room)

    def add(self, row_bytes: Sequence[int], columns: int, transit_bytes: int) -> Table:
        """Creates a table of zeros. It spills to disk to leave `transit_bytes` of the host free."""
        parts: list[list[Window]] = []
        filled = self.part_bytes
        for row, size in enumerate(row_bytes):
            for start in range(0, size, self.part_bytes):
                stop = min(start + self.part_bytes, size)
                if filled + stop - start > self.part_bytes:
                    parts.append([])
                    filled = 0
                parts[-1].append(Window(row, ((start, stop),)))
                filled = round_up(filled + stop - start, 64)
        with self._lock:
            return [
                tuple(self._add_slot(part, transit_bytes) for _ in range(columns)) for part in parts
            ]

    def visit(
        self, table: Table, columns: slice, visitor: Callable[..., None], mode: str = "rw"
    ) -> None:
        """Calls `visitor(row, span, *bytes_of_each_column)` for every piece of every row.

        Args:
            mode: Whether the visitor reads the bytes ("r"), overwrites all of them ("w"), or both.
        """
        parts = [part[columns] for part in table]
        on_disk = [(part, visitor, mode) for part in parts if not self._is_on_host(part)]
        on_host = list(filter(self._is_on_host, parts))
        self._workers.run(self._visit_on_disk, on_disk, lambda: self.scan(on_host, visitor, mode))

    def scan(self, table: Table, visitor: Callable[..., None], mode: str) -> None:
        """Visits every column, in order and on this thread."""
        for part in table:
            if self._is_on_host(part):
                _visit_pieces(part, [self._memory[slot] for slot in part], visitor)
            else:
                self._visit_on_disk(part, visitor, mode)

    def remove(self, table: Table) -> None:
        with self._lock:
            for slot in (slot for part in table for slot in part):
                self._written.discard(slot)
                if self._memory.pop(slot, None) is not None:
                    self.room += slot.nbytes
                else:
                    self._store.remove(slot)

    def close(self) -> None:
        self._workers.close()
        self._memory.clear()
        self._buffers = queue.SimpleQueue()
        self._store.close()

    def _is_on_host(self, part: Sequence[Slot]) -> bool:
        return all(slot in self._memory for slot in part)

    def _add_slot(self, windows: Sequence[Window], transit_bytes: int) -> Slot:
        self._count += 1
        slot = pack(f"state-{self._count}", [Entry.plain(window, np.uint8) for window in windows])
        fits = slot.nbytes + transit_bytes <= self.room
        if self._has_disk and not (fits and self._config.optimizer_tier == "auto"):
            self._store.create(slot)
        else:
            self.room -= slot.nbytes
            self._memory[slot] = allocate(slot.nbytes)
        return slot

    def _visit_on_disk(self, part: Sequence[Slot], visitor: Callable[..., None], mode: str) -> None:
        buffer = self._buffers.get()
        try:
            shares = buffer.reshape(_MOST_COLUMNS, -1)
            memories = [self._memory.get(x, shares[i][: x.nbytes]) for i, x in enumerate(part)]
            on_disk = [x for x in zip(part, memories, strict=True) if x[0] not in self._memory]
            for slot, memory in on_disk if "r" in mode else ():
                if slot in self._written:
                    self._store.read(slot, memory)
                else:
                    memory.fill(0)
            _visit_pieces(part, memories, visitor)
            for slot, memory in on_disk if "w" in mode else ():
                self._store.write(slot, memory)
                self._written.add(slot)
        finally:
            self._buffers.put(buffer)


def _visit_pieces(
    part: Sequence[Slot], memories: Sequence[np.ndarray], visitor: Callable[..., None]
) -> None:
    columns = [slot.views(memory) for slot, memory in zip(part, memories, strict=True)]
    for entry, *views in zip(part[0].entries, *columns, strict=True):
        visitor(entry.window.leaf, slice(*entry.window.box[0]), *views)

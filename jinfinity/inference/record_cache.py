"""The parts of a cache of *records*: pieces of a layer that are read only when a token needs them.

A record is an expert (`experts/`) or a neuron (`sparse/`). Each layer has slots of its own. With
one set for the whole model, a cache smaller than a token's records would evict every one of them
just before it is needed again.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jinfinity.inference.report import Usage

_THREADS = 8

Read = Callable[[], int]
"""Reads a part of a record into memory that it already has, and returns the bytes that it read."""


class SlotTable:
    """Which record each of a layer's slots holds. The least recently used one is evicted first.

    Attributes:
        held: The record in each slot, or -1.
        ages: How many passes ago each slot was last used.
        lookups: How many records have been wanted so far, of which `hits` were held.
    """

    def __init__(self, slots: int) -> None:
        self.held = np.full(slots, -1)
        self.ages = np.zeros(slots, np.int64)
        self.lookups = self.hits = 0

    def look_up(self, wanted: np.ndarray, window: int | None = None) -> np.ndarray:
        """Begins a pass that needs the records of the mask `wanted`. Returns those it must read.

        Args:
            window: For how many passes a record stays without being used. None sets no limit.
        """
        self.ages += 1
        if window is not None:
            self.held[self.ages > window] = -1
        is_hit = (self.held >= 0) & wanted[self.held]
        self.ages[is_hit] = 0
        is_missing = wanted.copy()
        is_missing[self.held[is_hit]] = False
        self.lookups += int(wanted.sum())
        self.hits += int(is_hit.sum())
        return np.flatnonzero(is_missing)

    def victims(self) -> np.ndarray:
        """All slots in the order in which to reuse them: the empty ones, and then the oldest."""
        return np.lexsort((-self.ages, self.held >= 0))

    def assign(self, slots: np.ndarray | int, records: np.ndarray | int) -> None:
        self.held[slots], self.ages[slots] = records, 0

    def resize(self, slots: int) -> None:
        """Changes the number of slots, and keeps the most recent records. They may move."""
        kept = self.victims()[::-1][:slots]
        added = (0, slots - len(kept))
        self.held = np.pad(self.held[kept], added, constant_values=-1)
        self.ages = np.pad(self.ages[kept], added)


class RecordReader:
    """Runs reads on several threads, in the order in which they were started.

    Attributes:
        read_bytes: The bytes of the reads that have been waited for.
    """

    def __init__(self) -> None:
        self.read_bytes = 0
        self._pool = ThreadPoolExecutor(_THREADS, "jinfinity-records")

    def start(self, reads: Sequence[Read]) -> list[Future[int]]:
        shares = (reads[first::_THREADS] for first in range(min(_THREADS, len(reads))))
        return [self._pool.submit(_in_turn, share) for share in shares]

    def wait(self, started: Sequence[Future[int]]) -> None:
        """Waits for what `start` returned. After a failure, the memory must not be used again."""
        self.read_bytes += sum(future.result() for future in started)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def usage_of(reader: RecordReader, tables: Sequence[SlotTable]) -> Usage:
    return Usage(reader.read_bytes, sum(x.hits for x in tables), sum(x.lookups for x in tables))


def _in_turn(reads: Sequence[Read]) -> int:
    return sum(read() for read in reads)

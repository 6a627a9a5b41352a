"""Decides when each action may start. It has no threads and no clock.

An action waits for the earlier actions that write what it touches or read what it writes, and for
the memory that it claims. Each memory is granted strictly in the order of submission. The oldest
unfinished action can therefore always start, so a schedule that fits when run one action at a time
never deadlocks, and everything else runs as far ahead as the memory allows.
"""

import bisect
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jinfinity.planning.actions import Action, Buffer, Free, Register


@dataclass(eq=False, slots=True)
class Task:
    """One submission of an action. `job` is whatever the submitter needs to run it."""

    action: Action
    job: Any
    device_bytes: int = 0
    buffers: list[Buffer] = field(default_factory=list)
    waiting: int = 0
    dependents: list["Task"] = field(default_factory=list)
    is_done: bool = False


class Scoreboard:
    """Tracks tasks across schedules, so one step's reads overlap the last step's writes.

    Attributes:
        capacity: The device memory that registers and scratch may take.
        device_bytes: What started tasks hold of it, and `pool_bytes` the same for the pool.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self.unfinished = 0
        self.device_bytes = self.pool_bytes = 0
        self._granted = 0
        self._spans: list[tuple[int, int]] = []
        self._device_queue: deque[Task] = deque()
        self._pool_queue: deque[Task] = deque()
        self._writer: dict[Hashable, Task] = {}
        self._readers: dict[Hashable, deque[Task]] = {}

    def submit(self, action: Action, job: Any) -> list[Task]:
        """Adds an action after all earlier ones, and returns the tasks that may now start."""
        task = Task(action, job, action.scratch_bytes, waiting=1)
        self.unfinished += 1
        reads, writes = set(action.reads), set(action.writes)
        if not isinstance(action, Free):
            for place in (x for x in writes if x not in self._writer):
                if isinstance(place, Register):
                    task.device_bytes += place.nbytes
                elif isinstance(place, Buffer):
                    task.buffers.append(place)
            reads |= {x.lender for x in reads | writes if isinstance(x, Register) and x.lender}

        before = {self._writer[name] for name in reads | writes if name in self._writer}
        for name in reads - writes:
            readers = self._readers.setdefault(name, deque())
            while readers and readers[0].is_done:
                readers.popleft()
            readers.append(task)
        for name in writes:
            before.update(self._readers.pop(name, ()))
            self._writer[name] = task
        if isinstance(action, Free):
            del self._writer[action.place]
        for earlier in before:
            if not earlier.is_done:
                earlier.dependents.append(task)
                task.waiting += 1

        for claim, queue in (
            (task.device_bytes, self._device_queue),
            (task.buffers, self._pool_queue),
        ):
            if claim:
                queue.append(task)
                task.waiting += 1
        return self._advance([task])

    def finish(self, task: Task) -> list[Task]:
        """Returns the tasks that may now start."""
        action, freed = task.action, task.action.scratch_bytes
        if isinstance(action, Free) and isinstance(action.place, Register):
            freed += action.place.nbytes
        elif isinstance(action, Free) and isinstance(action.place, Buffer):
            del self._spans[bisect.bisect_left(self._spans, (action.place.offset,))]
            self.pool_bytes -= action.place.slot.nbytes
        self._granted -= freed
        self.device_bytes -= freed
        self.unfinished -= 1
        dependents, task.dependents, task.job, task.is_done = task.dependents, [], None, True
        return self._advance(dependents)

    def _advance(self, unblocked: list[Task]) -> list[Task]:
        queue = self._device_queue
        while queue and self._granted + queue[0].device_bytes <= self.capacity:
            self._granted += queue[0].device_bytes
            unblocked.append(queue.popleft())
        while self._pool_queue and self._claim(self._pool_queue[0].buffers):
            unblocked.append(self._pool_queue.popleft())
        ready = []
        for task in unblocked:
            task.waiting -= 1
            if not task.waiting:
                self.device_bytes += task.device_bytes
                self.pool_bytes += sum(buffer.nbytes for buffer in task.buffers)
                ready.append(task)
        return ready

    def _claim(self, buffers: list[Buffer]) -> bool:
        spans = self._spans
        for new in buffers:
            before = bisect.bisect_left(spans, (new.end,))
            if before and spans[before - 1][1] > new.offset:
                return False
        for new in buffers:
            bisect.insort(spans, (new.offset, new.end))
        return True

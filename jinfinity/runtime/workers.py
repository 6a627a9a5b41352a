"""Worker threads that run the actions which the scoreboard releases.

Each lane (disk reads, disk writes, transfers each way, compute and updates) has threads of its own.
On an accelerator, one more thread issues all of the devices' work without waiting for any of it.
The lane's thread then only waits for the action's completion handle.
"""

import functools
import heapq
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import get_args

import jax

from jinfinity.core.errors import Error
from jinfinity.planning.actions import Lane, Run, Schedule
from jinfinity.planning.scoreboard import Capacity, Scoreboard, Task
from jinfinity.runtime.executor import Executor, Job
from jinfinity.runtime.trace import Event

_THREADS_A_DISK = 2
_EVENTS_KEPT = 20_000
_STUCK_SECONDS = 2


class Runtime:
    """Runs schedules in the order given. After a failure it runs nothing, and every wait raises.

    The main thread may call only `events` and `fail`. They take the lock directly, because an
    interrupt can leak it through a `Condition`.

    Attributes:
        moved: Bytes moved by each lane.
        peak_device_bytes: The most in registers and scratch, inputs included, since it was reset.
        peak_pool_bytes: The same for the host's pool of buffers.
    """

    def __init__(self, executor: Executor, disks: int) -> None:
        self._lanes: dict[Lane, int] = dict.fromkeys(get_args(Lane), 1)
        self._lanes["read"] = self._lanes["write"] = _THREADS_A_DISK * disks
        self._executor = executor
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self.moved: Counter[Lane] = Counter()
        self.peak_device_bytes = self.peak_pool_bytes = 0
        self.compute_seconds = 0.0
        self.reopen()

    def reopen(self) -> None:
        """After `close`, forgets all that was submitted, and any failure."""
        self._board = Scoreboard()
        self._queues = {lane: queue.SimpleQueue[Task | None]() for lane in self._lanes}
        self._to_issue = queue.SimpleQueue[list[Task] | None]()
        self._threads: list[threading.Thread] = []
        self._is_closing = False
        self._input_bytes = self._in_flight = 0
        self.failure: BaseException | None = None

    def submit(self, schedule: Schedule, inputs: Sequence[jax.Array], capacity: Capacity) -> Job:
        """Starts a schedule. Any that is still running must be of the same plan."""
        registers = {register: [x] for register, x in zip(schedule.inputs, inputs, strict=True)}
        job = Job(registers, capacity.has_link)
        if not self._threads:
            self._start()
        with self._changed:
            self._input_bytes = schedule.input_bytes
            self._board.capacity = capacity.beside(schedule)
            try:
                for action in schedule.actions:
                    self._dispatch(self._board.submit(action, job))
            except BaseException as error:
                # Half a schedule would leave the state half updated.
                self.failure = error
                raise
        return job

    def results(self, job: Job, *, is_harmless: bool) -> list[jax.Array]:
        """Waits for the job's results. Updates and writes may still be running afterwards.

        If the job `is_harmless`, as one that writes no state is, the runtime survives its failure.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.failure is not None or job.results is not None)
            if is_harmless and self.failure is not None:
                self._changed.wait_for(lambda: not self._in_flight)
                failure, self.failure, self._board = self.failure, None, Scoreboard()
                raise Error(_describe(failure)) from failure
        self.check()
        assert job.results is not None
        return job.results

    def drain(self) -> None:
        """Waits until nothing runs."""
        with self._changed:
            self._changed.wait_for(lambda: self.failure is not None or not self._board.unfinished)
        self.check()
        # It remembers finished tasks, and through them the plans that they came from.
        self._board = Scoreboard()

    def events(self) -> tuple[Event, ...]:
        with self._lock:
            return tuple(self._events)

    def fail(self, error: BaseException) -> None:
        """Stops as if an action had raised this."""
        with self._lock:
            self.failure = self.failure or error
            self._changed.notify_all()

    def close(self, *, is_alone: bool) -> None:
        """Abandons what has not started, and waits for what has.

        Unless it `is_alone`, a thread may be in a collective that another process will never join.
        """
        self._is_closing = True
        self._to_issue.put(None)
        for lane, count in self._lanes.items():
            for _ in range(count):
                self._queues[lane].put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if is_alone else _STUCK_SECONDS)

    def check(self) -> None:
        if (failure := self.failure) is not None:
            raise Error(
                f"{_describe(failure)}\nThe engine has stopped, because its state may be half "
                "updated. Remove the cause, and then restore a checkpoint or start a new engine."
            ) from failure

    def _start(self) -> None:
        for lane, count in self._lanes.items():
            for _ in range(count):
                self._start_thread(lane, functools.partial(self._work, lane))
        self._start_thread("issue", self._issue)

    def _start_thread(self, name: str, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name=f"jinfinity-{name}", daemon=True))
        self._threads[-1].start()

    def _issue(self) -> None:
        ready: list[Task] = []
        while True:
            while not (ready and self._to_issue.empty()):
                if (tasks := self._to_issue.get()) is None:
                    return
                for task in tasks:
                    heapq.heappush(ready, task)
            task = heapq.heappop(ready)
            self._attempt(self._issue_one, task)
            assert task.action.stream is not None
            self._queues[task.action.stream].put(task)

    def _issue_one(self, task: Task) -> None:
        self._executor.issue(task.action, task.job)
        with self._changed:
            self._dispatch(self._board.issue(task))

    def _work(self, lane: Lane) -> None:
        while (task := self._queues[lane].get()) is not None:
            job = task.job
            self._attempt(self._run, task)
            with self._changed:
                self._in_flight -= 1
                if self.failure or job.results is not None or not self._board.unfinished:
                    self._changed.notify_all()
            del job

    def _attempt(self, step: Callable[[Task], None], task: Task) -> None:
        try:
            if self.failure is None and not self._is_closing:
                with jax.enable_x64(task.job.has_x64):
                    step(task)
        except BaseException as error:
            self.failure = self.failure or error

    def _run(self, task: Task) -> None:
        action, start = task.action, time.perf_counter()
        assert action.lane is not None
        with jax.profiler.TraceAnnotation(action.name):
            moved = self._executor.execute(action, task.job)
        end = time.perf_counter()
        with self._changed:
            self.moved[action.lane] += moved
            self.compute_seconds += end - start if isinstance(action, Run) else 0
            self._events.append(Event(action.lane, action.name, start, end))
            self._dispatch(self._board.finish(task))

    def _dispatch(self, ready: list[Task]) -> None:
        board, to_issue = self._board, []
        while ready:
            device_bytes = board.device_bytes + self._input_bytes
            self.peak_device_bytes = max(self.peak_device_bytes, device_bytes)
            self.peak_pool_bytes = max(self.peak_pool_bytes, board.pool_bytes)
            task = ready.pop(0)
            if task.action.lane is None:
                self._executor.execute(task.action, task.job)
                ready += board.finish(task)
                continue
            self._in_flight += 1
            if task.needs_issue:
                to_issue.append(task)
            else:
                self._queues[task.action.lane].put(task)
        # All at once, or a stage could be issued ahead of a transfer that is ready too.
        if to_issue:
            self._to_issue.put(to_issue)


def _describe(failure: BaseException) -> str:
    if isinstance(failure, Error):
        return str(failure)
    text = f"{type(failure).__name__}: {failure}"
    if isinstance(failure, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in text:
        text += (
            "\nThe device's free memory is scattered, or other arrays have taken it. "
            "Free those, or lower device_memory."
        )
    return text

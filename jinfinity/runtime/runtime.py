"""Worker threads that run the actions which the scoreboard releases, one set for each lane."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, get_args

import jax

from jinfinity.errors import Error
from jinfinity.planning.actions import Lane, Run, Schedule
from jinfinity.planning.scoreboard import Scoreboard, Task
from jinfinity.runtime.performer import Job, Performer
from jinfinity.runtime.trace import Event

_THREADS_A_DISK = 2
_EVENTS_KEPT = 20_000
_STUCK_SECONDS = 2


class Runtime:
    """Runs schedules in the order given. After a failure it runs nothing, and every wait raises.

    Attributes:
        moved: Bytes moved by each lane.
        peak_device_bytes: The most in registers and scratch, inputs included, since it was reset.
        peak_pool_bytes: Likewise for the pool.
    """

    def __init__(self, performer: Performer, disks: int) -> None:
        self._lanes: dict[Lane, int] = dict.fromkeys(get_args(Lane), 1)
        self._lanes["read"] = self._lanes["write"] = _THREADS_A_DISK * disks
        self._performer = performer
        self._changed = threading.Condition()
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self.moved: Counter[Lane] = Counter()
        self.peak_device_bytes = self.peak_pool_bytes = 0
        self.compute_seconds = 0.0
        self.reopen()

    def reopen(self) -> None:
        """After `close`, forgets all that was submitted, and any failure."""
        self._board = Scoreboard()
        self._queues = {lane: queue.SimpleQueue[Task | None]() for lane in self._lanes}
        self._threads: list[threading.Thread] = []
        self._is_closing = False
        self._input_bytes = self._in_flight = 0
        self.failure: BaseException | None = None

    def submit(self, schedule: Schedule, inputs: Sequence[Any], working_bytes: int) -> Job:
        """Starts a schedule. Any that is still running must have the same `working_bytes`."""
        job = Job({register: [x] for register, x in zip(schedule.inputs, inputs, strict=True)})
        if not self._threads:
            self._start()
        with self._changed:
            self._input_bytes = sum(register.nbytes for register in schedule.inputs)
            self._board.capacity = working_bytes - self._input_bytes
            try:
                for action in schedule.actions:
                    self._dispatch(self._board.submit(action, job))
            except BaseException as error:
                # Half a schedule would leave the state half updated.
                self.failure = error
                raise
        return job

    def results(self, job: Job, *, is_harmless: bool) -> list[Any]:
        """Waits for the job's results. Updates and writes may still be running afterwards.

        If all that runs `is_harmless`, a failure is raised once and the runtime goes on.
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
        with self._changed:
            return tuple(self._events)

    def fail(self, error: BaseException) -> None:
        """Stops as if an action had raised this."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def close(self, *, is_alone: bool) -> None:
        """Abandons what has not started, and waits for what has.

        Unless it `is_alone`, a thread may be in a collective that another process will never join.
        """
        self._is_closing = True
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
                name = f"jinfinity-{lane}"
                thread = threading.Thread(target=self._work, args=(lane,), name=name, daemon=True)
                self._threads.append(thread)
                thread.start()

    def _work(self, lane: Lane) -> None:
        while (task := self._queues[lane].get()) is not None:
            job = task.job
            try:
                if self.failure is None and not self._is_closing:
                    self._run(lane, task)
            except BaseException as error:
                self.failure = self.failure or error
            with self._changed:
                self._in_flight -= 1
                if self.failure or job.results is not None or not self._board.unfinished:
                    self._changed.notify_all()
            del job

    def _run(self, lane: Lane, task: Task) -> None:
        start = time.perf_counter()
        with jax.enable_x64(task.job.has_x64), jax.profiler.TraceAnnotation(task.action.name):
            moved = self._performer.perform(task.action, task.job)
        end = time.perf_counter()
        with self._changed:
            self.moved[lane] += moved
            self.compute_seconds += end - start if isinstance(task.action, Run) else 0
            self._events.append(Event(lane, task.action.name, start, end))
            self._dispatch(self._board.finish(task))

    def _dispatch(self, ready: list[Task]) -> None:
        board = self._board
        while ready:
            self.peak_device_bytes = max(
                self.peak_device_bytes, board.device_bytes + self._input_bytes
            )
            self.peak_pool_bytes = max(self.peak_pool_bytes, board.pool_bytes)
            task = ready.pop(0)
            if task.action.lane is None:
                self._performer.perform(task.action, task.job)
                ready += board.finish(task)
            else:
                self._in_flight += 1
                self._queues[task.action.lane].put(task)


def _describe(failure: BaseException) -> str:
    return str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"

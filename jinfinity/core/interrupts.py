"""Keeps Ctrl-C away from the code that changes an engine's state.

A signal's handler can raise between any two bytecodes of the main thread: halfway through a change,
or after a `Condition` has taken its lock and before the `with` block would release it. No other
thread ever runs a handler. So the main thread hands such work to another, and only waits for it,
in a way that an exception cannot damage. If it is interrupted, the work goes on without it.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import jax

from jinfinity.core import compat

_Result = TypeVar("_Result")

# The shields that the main thread has given work to, and has not seen finish it.
_unfinished: set["Shield"] = set()


class Outcome(Generic[_Result]):
    """A result or an exception that is still to come. Unlike a `Future`, it has no lock to leak."""

    def __init__(self) -> None:
        self.is_done = False
        self._result: _Result | None = None
        self._error: BaseException | None = None
        self._waiters: list[queue.SimpleQueue[None]] = []

    def compute(self, action: Callable[[], _Result]) -> None:
        """Calls `action`, and keeps what it returns or raises."""
        try:
            self._result = action()
        except BaseException as error:
            self._error = error

    def announce(self) -> None:
        """Wakes all who wait."""
        self.is_done = True
        for waiter in self._waiters:
            waiter.put(None)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once it has been announced, or raises `TimeoutError`."""
        self._waiters.append(waiter := queue.SimpleQueue[None]())
        if not self.is_done:
            with contextlib.suppress(queue.Empty):
                waiter.get(timeout=timeout and max(timeout, 0))
        if not self.is_done:
            raise TimeoutError

    def result(self) -> _Result:
        self.wait()
        if self._error is not None:
            raise self._error
        return cast(_Result, self._result)


_Work = tuple[Callable[[], Any], bool, Outcome[Any]]


class Shield:
    """Runs the main thread's actions on a thread of their own, where nothing can interrupt them.

    Attributes:
        is_abandoned: Whether the caller of the running action has stopped waiting for it. A long
            action that can safely be given up should then raise.
    """

    def __init__(self) -> None:
        self.is_abandoned = False
        self._worker: tuple[threading.Thread, queue.SimpleQueue[_Work | None]] | None = None

    def run(self, action: Callable[[], _Result]) -> _Result:
        """Returns `action()`. Of the caller's JAX settings, it gets only that of 64-bit types."""
        if not _is_main():
            return action()
        wait_for_abandoned()
        self.is_abandoned = False
        _unfinished.add(self)
        try:
            outcome = self._hand_over(action)
        except BaseException:
            self.is_abandoned = True
            raise
        _unfinished.discard(self)
        return outcome.result()

    def wait(self) -> None:
        """Returns once every action so far has ended."""
        if self._is_started():
            self._hand_over(lambda: None)
        _unfinished.discard(self)

    def close(self, action: Callable[[], None]) -> None:
        """Runs a last action and ends the thread. It starts none, since Python may be exiting."""
        try:
            if self._is_started():
                self.run(action)
            else:
                action()
        finally:
            if self not in _unfinished and self._worker:
                (thread, work), self._worker = self._worker, None
                work.put(None)
                if thread is not threading.current_thread():
                    thread.join()

    def _is_started(self) -> bool:
        # A forked process has lost the thread.
        return self._worker is not None and self._worker[0].is_alive()

    def _hand_over(self, action: Callable[[], _Result]) -> Outcome[_Result]:
        if not self._is_started():
            work = queue.SimpleQueue[_Work | None]()
            thread = threading.Thread(
                target=_serve, args=[work], name="jinfinity-call", daemon=True
            )
            thread.start()
            self._worker = thread, work
        assert self._worker is not None
        self._worker[1].put((action, compat.has_x64(), outcome := Outcome[_Result]()))
        outcome.wait()
        return outcome


def uninterrupted(action: Callable[[], _Result]) -> _Result:
    """Returns `action()`. A first interrupt is raised once that has ended, and a second at once."""
    shield = Shield()
    try:
        return shield.run(action)
    finally:
        shield.close(lambda: None)


def wait_for_abandoned() -> None:
    """Waits for the actions that the main thread was interrupted in, whichever engine's they are.

    One engine's step may be reading another's weights, so those must not change meanwhile.
    """
    for shield in list(_unfinished) if _is_main() else ():
        shield.wait()


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _serve(work: "queue.SimpleQueue[_Work | None]") -> None:
    while (item := work.get()) is not None:
        action, has_x64, outcome = item
        with jax.enable_x64(has_x64):
            outcome.compute(action)
        # The action holds its engine, which must be free to go as soon as its caller drops it.
        del item, action
        outcome.announce()
        del outcome

"""Lets every signal that would kill a run end it between steps, where its state is whole."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_NOTICE = b"\nStopping after this step, to save it. Press Ctrl-C to stop at once.\n"
# Python ignores SIGPIPE and SIGXFSZ, so they arrive as failed writes. A fault cannot be survived.
_NAMES = "HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU POLL PWR STKFLT"
# Launchers such as `timeout` signal both a process and its group.
_ECHO_SECONDS = 1


class Signals:
    """The signals that a run receives.

    Attributes:
        first: The number of the first one, or 0.
        is_deferred: Whether a signal is only noted, or else raises `KeyboardInterrupt`. A further
            Ctrl-C or a repeated SIGTERM always raises it.
    """

    def __init__(self) -> None:
        self.first = 0
        self.is_deferred = False
        self._first_at = 0.0

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self.first:
            is_repeated = number == self.first and time.monotonic() > self._first_at + _ECHO_SECONDS
            if number == signal.SIGINT or (number == signal.SIGTERM and is_repeated):
                raise KeyboardInterrupt
            return
        self.first, self._first_at = number, time.monotonic()
        if not self.is_deferred:
            raise KeyboardInterrupt
        # The signal may have landed inside a print, and Python's streams are not reentrant.
        with contextlib.suppress(OSError):
            os.write(2, _NOTICE)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        def report(unraisable: "sys.UnraisableHookArgs") -> None:
            # Raised inside JAX's callback for the garbage collector, it is lost. `first` is not.
            if unraisable.exc_type is not KeyboardInterrupt:
                hook(unraisable)

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, sys, "unraisablehook", hook := sys.unraisablehook)
            sys.unraisablehook = report
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, *_unclaimed()):
                    stack.callback(signal.signal, number, signal.signal(number, self.receive))
            yield


def name_of(number: int) -> str:
    return next((x.name for x in signal.Signals if x == number), f"signal {number}")


def _unclaimed() -> list[int]:
    """The other signals that would kill this process. One that `nohup` ignores stays ignored."""
    names = _NAMES.split() + ["ABRT"] * (not faulthandler.is_enabled())
    numbers = [getattr(signal, f"SIG{name}") for name in names if hasattr(signal, f"SIG{name}")]
    numbers += [x for x in signal.valid_signals() if x >= getattr(signal, "SIGRTMIN", signal.NSIG)]
    return [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
